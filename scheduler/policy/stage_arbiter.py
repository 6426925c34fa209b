"""The stage arbiter: which stage gets a runner's next free slot, and why."""

from collections.abc import Mapping
from typing import Literal, get_args

from speechfleet.contract.settings import ArbiterSettings

Stage = Literal["prepare", "report", "finalize"]
STAGES: tuple[Stage, ...] = get_args(Stage)
#: The reasons that `status` shows for a unit whose stages are not ordered by the arbiter.
ONE_AT_A_TIME = "its jobs run one at a time"
BETWEEN_DECODE_STEPS = "its jobs join and leave between decode steps"


def next_stage(ages: Mapping[Stage, float], settings: ArbiterSettings) -> tuple[Stage, str] | None:
    """Choose a stage, with the reason. `ages` has each stage that has work, with the seconds that it has waited."""
    limits: dict[Stage, float] = {
        "finalize": settings.finalize_aging_ms,
        "prepare": settings.prepare_aging_ms,
    }
    overdue = {
        stage: 1000 * ages[stage] - limit for stage, limit in limits.items() if limit and stage in ages
    }
    if overdue:
        stage = max(overdue, key=overdue.__getitem__)
        if overdue[stage] >= 0:
            return stage, f"{stage} has aged"
    if "report" in ages:
        return "report", "report goes first"
    return (max(ages, key=ages.__getitem__), "nothing to report") if ages else None
