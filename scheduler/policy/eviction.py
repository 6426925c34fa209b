"""Deciding which idle units to evict and which to load ahead, across the fleet."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from speechfleet.contract.names import find_unit, fold
from speechfleet.contract.status import ResidentUnit
from speechfleet.store.fleet.commands import Action
from speechfleet.store.fleet.presence import Report, Worker

_Reports = Sequence[tuple[Worker, Report]]


@dataclass(frozen=True)
class Decision:
    action: Action
    worker_id: str
    unit: str
    keep: int = 0


def decide(workers: Sequence[Worker], held: Collection[str]) -> Iterator[Decision]:
    """Decide on a sweep's commands. Equal snapshots give equal decisions, so racing sweeps want the same leases."""
    reports = [(worker, worker.report) for worker in workers if worker.report]
    min_copies = dict.fromkeys(held, 1)
    for worker, report in reports:
        for unit, count in worker.identity.min_warm.items():
            min_copies[fold(unit)] = max(count, min_copies.get(fold(unit), 0))
        for unit in report.must_evict:
            yield Decision(Action.EVICT_IF_MEMORY_IS_SHORT, worker.identity.id, unit)
        if report.needs_new_child:
            yield Decision(Action.REPLACE_CHILD, worker.identity.id, "")
    yield from _evict_idle(reports, min_copies)
    yield from _load_ahead(reports, min_copies)


def _evict_idle(reports: _Reports, min_copies: Mapping[str, int]) -> Iterator[Decision]:
    """Evict the copies that are past their idle time, in LRU order, down to each unit's minimum."""
    copies: dict[str, list[tuple[str, ResidentUnit]]] = {}
    for worker, report in reports:
        for resident in report.resident:
            if resident.unit not in report.must_evict:
                copies.setdefault(fold(resident.unit), []).append((worker.identity.id, resident))
    for unit, loaded in copies.items():
        keep = min_copies.get(unit, 0)
        overdue = [(worker_id, resident) for worker_id, resident in loaded if _is_past_idle_time(resident)]
        overdue.sort(key=lambda copy: -copy[1].idle_for)
        for worker_id, resident in overdue[: max(0, len(loaded) - keep)]:
            yield Decision(Action.EVICT_IF_IDLE, worker_id, resident.unit, keep)


def _load_ahead(reports: _Reports, min_copies: Mapping[str, int]) -> Iterator[Decision]:
    """Load the copies that are missing, preferring idle workers and then those with the fewest units."""
    chosen: list[str] = []
    for unit, count in sorted(min_copies.items()):
        cold = [(worker, report) for worker, report in reports if not _has(report, unit)]
        able = [(worker, report) for worker, report in cold if _can_warm(worker, report, unit)]
        able.sort(
            key=lambda each: (_is_busy(each[1]), len(each[1].resident) + chosen.count(each[0].identity.id))
        )
        missing = count - (len(reports) - len(cold))
        for worker, _ in able[: max(0, missing)]:
            chosen.append(worker.identity.id)
            spelling = find_unit(unit, worker.identity.units) or unit
            yield Decision(Action.LOAD_AHEAD, worker.identity.id, spelling)


def _is_past_idle_time(resident: ResidentUnit) -> bool:
    return not resident.pinned and 0 < resident.idle_seconds <= resident.idle_for


def _has(report: Report, unit: str) -> bool:
    return find_unit(unit, [*(each.unit for each in report.resident), report.loading or ""]) is not None


def _can_warm(worker: Worker, report: Report, unit: str) -> bool:
    serves = find_unit(unit, worker.identity.units) is not None
    return serves and not (report.fault or worker.paused_for or find_unit(unit, report.cannot_warm))


def _is_busy(report: Report) -> bool:
    return report.loading is not None or any(each.busy for each in report.resident)
