"""The fleet's figures for Prometheus. They come from Redis, so every gateway gives the same."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from speechfleet.client.service import ServiceFleet
from speechfleet.contract.errors import FleetUnreachable
from speechfleet.contract.names import fold

#: By their names in Redis: the metric, its labels, and what it counts.
_TOTALS = {
    "jobs": ("jobs", "unit state", "Jobs that have ended."),
    "seconds": ("stage_seconds", "unit stage", "Jobs' time in each stage."),
    "audio": ("audio_seconds", "unit", "Audio heard or spoken by jobs that succeeded."),
    "loads": ("loads", "unit reason", "Loads of a unit."),
    "evicts": ("evictions", "unit reason", "Evictions of a unit."),
    "refusals": ("refusals", "unit", "Jobs that admission refused."),
}
#: What a job counts as until its unit has finished one.
_UNMEASURED_SECONDS = 1


@dataclass(frozen=True)
class FleetCollector:
    fleet: ServiceFleet
    statuses: Mapping[int, int]

    def collect(self) -> Iterator[Metric]:
        found: list[Metric] = []
        with suppress(FleetUnreachable):
            found = list(self._of_fleet())
        yield from found
        yield _gauge("redis_up", "", "Whether Redis answers.", [[bool(found)]])
        yield _counter("gateway_responses", "status", "This gateway's responses.", self.statuses.items())

    def _of_fleet(self) -> Iterator[Metric]:
        status, totals = self.fleet.status(), self.fleet.totals()
        for name, described in _TOTALS.items():
            yield _counter(*described, ((*labels, value) for labels, value in totals[name].items()))
        units = list(map(fold, status.queues))
        queues = self.fleet.queues(units)
        # Workers may share a name, and two series may not.
        workers = {each.name: each for each in status.workers}.items()
        yield _gauge("queue_depth", "unit priority", "Messages waiting.", (each[:3] for each in queues))
        ages = ((*each[:2], each[3]) for each in queues)
        yield _gauge("queue_age_seconds", "unit priority", "How long the next message has waited.", ages)
        work = (
            (fold(unit), count * totals["cost"].get((fold(unit),), _UNMEASURED_SECONDS))
            for unit, count in status.queues.items()
        )
        yield _gauge("queue_device_seconds", "unit", "The device time that the waiting jobs may take.", work)
        yield _gauge("unit_jobs_open", "unit", "Jobs that wait or run.", self.fleet.open_jobs(units))
        serving = ((unit, sum(unit in map(fold, each.units) for each in status.workers)) for unit in units)
        yield _gauge("unit_workers", "unit", "Workers that serve the unit.", serving)
        yield _gauge("beat_up", "", "Whether a beat is running.", [[status.beat]])
        yield _gauge(
            "jobs_active", "", "Jobs accepted and not yet ended.", [[status.admission.counts.active]]
        )
        healthy = ((name, each.healthy) for name, each in workers)
        yield _gauge("worker_healthy", "worker", "Whether its device works.", healthy)
        memory = ((name, *figure) for name, each in workers for figure in each.memory or ())
        yield _gauge("device_bytes", "worker kind", "The device's used, free and total memory.", memory)
        resident = ((name, fold(unit.unit), unit.bytes) for name, each in workers for unit in each.resident)
        yield _gauge("resident_bytes", "worker unit", "The size of each loaded unit.", resident)
        for outcome in ("hits", "misses"):
            counts = ((name, getattr(each.speaker_cache, outcome)) for name, each in workers)
            yield _counter(f"speaker_cache_{outcome}", "worker", f"The speaker cache's {outcome}.", counts)


def _gauge(name: str, labels: str, meaning: str, rows: Iterable[Sequence[Any]]) -> Metric:
    return _filled(GaugeMetricFamily(f"speechfleet_{name}", meaning, labels=labels.split()), rows)


def _counter(name: str, labels: str, meaning: str, rows: Iterable[Sequence[Any]]) -> Metric:
    return _filled(CounterMetricFamily(f"speechfleet_{name}", meaning, labels=labels.split()), rows)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, rows: Iterable[Sequence[Any]]) -> Metric:
    for *labels, value in rows:
        family.add_metric(list(map(str, labels)), float(value))
    return family
