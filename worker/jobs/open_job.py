"""What a runner keeps of a job while it runs its parts: the checked request, and the open input."""

from collections.abc import Sequence
from typing import Any

from speechfleet.contract.settings import Settings
from speechfleet.store.redis.client import Redis
from speechfleet.worker.jobs.part import Part
from speechfleet.worker.jobs.plan import Plan
from speechfleet.worker.models.base import AnyProcessor


class OpenJob:
    """A job with no input but its request, such as a function's call. The others' classes derive from it."""

    #: By the input's header or length. Known once it is open.
    expected_parts = 1
    #: Whether a client may play its outputs as they come, so that they must not wait for the result.
    has_listener = False

    def __init__(self, plan: Plan, settings: Settings, redis: Redis) -> None:
        self.plan, self._settings, self._redis = plan, settings, redis

    @property
    def is_shareable(self) -> bool:
        """Whether another runner could start one of its parts cheaply."""
        return True

    def open(self, part: Part) -> Any:
        """Check all that needs no model. Returns what `read` goes on from."""

    def read(self, part: Part, opened: Any, processor: AnyProcessor) -> Any:
        """The part's share of the input, as the processor takes it."""
        return opened

    def encrypt(self, values: list[Any]) -> list[Any]:
        """The values as Redis may have them."""
        return values

    def decrypt(self, saved: Sequence[Any]) -> Sequence[Any]:
        return saved

    def finish(self, part: Part) -> None:
        """Let go of what the part has read."""

    def abandon(self) -> None:
        """Stop whatever still reads the input, since the job has its outcome."""

    def close(self) -> None:
        """Called once no thread uses it."""
