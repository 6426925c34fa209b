"""Deciding which idle units to evict and which to load ahead, across the fleet."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from speechfleet.contract.names import find_unit, fold
from speechfleet.contract.status import ResidentUnit
from speechfleet.store.fleet.commands import Action
from speechfleet.store.fleet.presence import Report, Worker


@dataclass(frozen=True)
class Decision:
    action: Action
    worker_id: str
    unit: str
    keep: int = 0


def decide(workers: Sequence[Worker], held: Collection[str]) -> Iterator[Decision]:
    """The same snapshot gives the same decisions, so sweeps that race ask for the same leases."""
    reports = [(worker, worker.report) for worker in workers if worker.report]
    wanted = dict.fromkeys(held, 1)
    copies: dict[str, list[tuple[str, ResidentUnit]]] = {}
    for worker, report in reports:
        for unit, count in worker.identity.min_warm.items():
            wanted[fold(unit)] = max(count, wanted.get(fold(unit), 0))
        yield from (
            Decision(Action.EVICT_IF_MEMORY_IS_SHORT, worker.identity.id, unit) for unit in report.must_evict
        )
        if report.needs_new_child:
            yield Decision(Action.REPLACE_CHILD, worker.identity.id, "")
        for resident in report.resident:
            if resident.unit not in report.must_evict:
                copies.setdefault(fold(resident.unit), []).append((worker.identity.id, resident))
    for unit, loaded in copies.items():
        keep = wanted.get(unit, 0)
        overdue = [
            (id, each) for id, each in loaded if not each.pinned and 0 < each.idle_seconds <= each.idle_for
        ]
        overdue.sort(key=lambda copy: -copy[1].idle_for)
        for worker_id, resident in overdue[: max(0, len(loaded) - keep)]:
            yield Decision(Action.EVICT_IF_IDLE, worker_id, resident.unit, keep)
    chosen: list[str] = []
    for unit, count in sorted(wanted.items()):
        cold = [(worker, report) for worker, report in reports if not _has(report, unit)]
        able = [(worker, report) for worker, report in cold if _can_warm(worker, report, unit)]
        able.sort(
            key=lambda each: (_is_busy(each[1]), len(each[1].resident) + chosen.count(each[0].identity.id))
        )
        for worker, _ in able[: max(0, count - (len(reports) - len(cold)))]:
            chosen.append(worker.identity.id)
            yield Decision(
                Action.LOAD_AHEAD, worker.identity.id, find_unit(unit, worker.identity.units) or unit
            )


def _has(report: Report, unit: str) -> bool:
    return find_unit(unit, [*(each.unit for each in report.resident), report.loading or ""]) is not None


def _can_warm(worker: Worker, report: Report, unit: str) -> bool:
    serves = find_unit(unit, worker.identity.units) is not None
    return serves and not (report.fault or worker.paused_for or find_unit(unit, report.cannot_warm))


def _is_busy(report: Report) -> bool:
    return report.loading is not None or any(each.busy for each in report.resident)
