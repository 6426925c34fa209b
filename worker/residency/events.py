"""What the residency manager reports at each load and each eviction."""

import logging
from dataclasses import dataclass
from typing import Literal

from speechfleet.contract.sizes import format_size

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Event:
    action: Literal["load", "evict"]
    unit: str
    device: str
    reason: str
    bytes: int
    seconds: float


def log_event(event: Event) -> None:
    verb = "Loaded" if event.action == "load" else "Evicted"
    size = f"{format_size(event.bytes)}, {event.bytes} bytes"
    logger.info(
        "%s %s on %s (%s): %s, in %.2f s", verb, event.unit, event.device, event.reason, size, event.seconds
    )
