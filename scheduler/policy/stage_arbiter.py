"""The stage arbiter: which stage a free turn in a runner goes to, and why."""

from collections.abc import Mapping
from typing import Literal, get_args

from speechfleet.contract.settings import ArbiterSettings

Stage = Literal["prepare", "report", "finalize"]
STAGES: tuple[Stage, ...] = get_args(Stage)
ONE_AT_A_TIME = "its jobs run one at a time"
BETWEEN_STEPS = "its jobs join and leave between steps"


def next_step(ages: Mapping[Stage, float], settings: ArbiterSettings) -> tuple[Stage, str] | None:
    """`ages` has the stages that have a step to take, each with the seconds for which it has waited."""
    limits: dict[Stage, float] = {
        "finalize": settings.finalize_aging_ms,
        "prepare": settings.prepare_aging_ms,
    }
    overdue = {
        stage: 1000 * ages[stage] - limit for stage, limit in limits.items() if limit and stage in ages
    }
    if overdue and overdue[stage := max(overdue, key=overdue.__getitem__)] >= 0:
        return stage, f"{stage} has aged"
    if "report" in ages:
        return "report", "report goes first"
    return (max(ages, key=ages.__getitem__), "nothing to report") if ages else None
