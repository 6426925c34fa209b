"""The stage arbiter: which step a free thread of a worker takes next, and why."""

from dataclasses import dataclass
from typing import Literal

from speechfleet.contract.settings import ArbiterSettings

Stage = Literal["prepare", "decode", "finalize"]
DECODE_FIRST = "decode goes first"


@dataclass(frozen=True, slots=True)
class Pending:
    """The steps that this thread could take. An age is in seconds, and None where there is no such step."""

    can_decode: bool
    #: The batches that it has decoded since its last other step.
    burst: int
    prepare_age: float | None
    finalize_age: float | None


def next_step(pending: Pending, settings: ArbiterSettings) -> tuple[Stage, str] | None:
    others: tuple[tuple[Stage, float | None, float], ...] = (
        ("finalize", pending.finalize_age, settings.finalize_aging_ms),
        ("prepare", pending.prepare_age, settings.prepare_aging_ms),
    )
    waiting = [(stage, 1000 * age, limit) for stage, age, limit in others if age is not None]
    if aged := [(age - limit, stage) for stage, age, limit in waiting if 0 < limit <= age]:
        stage = max(aged)[1]
        return stage, f"{stage} has aged"
    if pending.can_decode and not (waiting and 0 < settings.decode_burst <= pending.burst):
        return "decode", DECODE_FIRST
    if not waiting:
        return None
    stage = max(waiting, key=lambda each: each[1])[0]
    return stage, "decode_burst is spent" if pending.can_decode else "nothing to decode"
