"""The metrics for Prometheus. The fleet's figures come from Redis, so every gateway reports the same ones."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from speechfleet.client.service import ServiceFleet
from speechfleet.contract.errors import FleetUnreachable
from speechfleet.contract.names import fold
from speechfleet.contract.status import FleetStatus, WorkerStatus

#: The counters that Redis keeps, by their names there: each one's metric name, labels and help text.
_COUNTERS = {
    "jobs": ("jobs", "unit state", "Jobs that have ended."),
    "seconds": ("stage_seconds", "unit stage", "Jobs' time in each stage."),
    "audio": ("audio_seconds", "unit", "Audio transcribed or spoken by jobs that succeeded."),
    "loads": ("loads", "unit reason", "Loads of a unit."),
    "evicts": ("evictions", "unit reason", "Evictions of a unit."),
    "refusals": ("refusals", "unit", "Jobs that admission refused."),
}
#: The device time that a queued job is assumed to need, until its unit has finished a job and has a measured cost.
_DEFAULT_JOB_SECONDS = 1

#: A metric's series. Each row has the values of the labels, and then the metric's value.
Rows = Iterable[Sequence[Any]]


@dataclass(frozen=True)
class FleetCollector:
    fleet: ServiceFleet
    status_counts: Mapping[int, int]

    def collect(self) -> Iterator[Metric]:
        from_redis: list[Metric] = []
        with suppress(FleetUnreachable):
            from_redis = list(self._fleet_metrics())
        yield from from_redis
        yield _gauge("redis_up", "", "Whether Redis answers.", [[bool(from_redis)]])
        yield _counter("gateway_responses", "status", "This gateway's responses.", self.status_counts.items())

    def _fleet_metrics(self) -> Iterator[Metric]:
        status = self.fleet.status()
        totals = self.fleet.totals()
        for redis_name, (name, labels, help_text) in _COUNTERS.items():
            rows = [(*label_values, value) for label_values, value in totals[redis_name].items()]
            yield _counter(name, labels, help_text, rows)
        yield from self._unit_metrics(status, totals["cost"])
        yield _gauge("beat_up", "", "Whether a beat is running.", [[status.beat]])
        active = status.admission.counts.active
        yield _gauge("jobs_active", "", "Jobs accepted and not yet ended.", [[active]])
        # Two workers may share a name, but Prometheus forbids two series with the same labels, so only one is reported.
        yield from _worker_metrics({worker.name: worker for worker in status.workers})

    def _unit_metrics(self, status: FleetStatus, job_seconds: Mapping[Any, float]) -> Iterator[Metric]:
        units = [fold(unit) for unit in status.queues]
        queues = self.fleet.queues(units)
        depths = [(unit, priority, depth) for unit, priority, depth, _ in queues]
        yield _gauge("queue_depth", "unit priority", "Messages waiting.", depths)
        ages = [(unit, priority, age) for unit, priority, _, age in queues]
        yield _gauge("queue_age_seconds", "unit priority", "How long the next message has waited.", ages)
        work = [
            (unit, waiting * job_seconds.get((unit,), _DEFAULT_JOB_SECONDS))
            for unit, waiting in zip(units, status.queues.values(), strict=True)
        ]
        yield _gauge("queue_device_seconds", "unit", "The device time that the waiting jobs may take.", work)
        yield _gauge("unit_jobs_open", "unit", "Jobs that wait or run.", self.fleet.open_jobs(units))
        served = [set(map(fold, worker.units)) for worker in status.workers]
        worker_counts = [(unit, sum(unit in each for each in served)) for unit in units]
        yield _gauge("unit_workers", "unit", "Workers that serve the unit.", worker_counts)


def _worker_metrics(workers: Mapping[str, WorkerStatus]) -> Iterator[Metric]:
    healthy, memory, resident, hits, misses = [], [], [], [], []
    for name, worker in workers.items():
        healthy.append((name, worker.healthy))
        for kind, size in worker.memory or ():
            memory.append((name, kind, size))
        for unit in worker.resident:
            resident.append((name, fold(unit.unit), unit.bytes))
        hits.append((name, worker.speaker_cache.hits))
        misses.append((name, worker.speaker_cache.misses))
    yield _gauge("worker_healthy", "worker", "Whether the worker's device works.", healthy)
    yield _gauge("device_bytes", "worker kind", "The device's used, free and total memory.", memory)
    yield _gauge("resident_bytes", "worker unit", "The size of each loaded unit.", resident)
    yield _counter("speaker_cache_hits", "worker", "The speaker cache's hits.", hits)
    yield _counter("speaker_cache_misses", "worker", "The speaker cache's misses.", misses)


def _gauge(name: str, labels: str, help_text: str, rows: Rows) -> Metric:
    return _with_rows(GaugeMetricFamily(f"speechfleet_{name}", help_text, labels=labels.split()), rows)


def _counter(name: str, labels: str, help_text: str, rows: Rows) -> Metric:
    return _with_rows(CounterMetricFamily(f"speechfleet_{name}", help_text, labels=labels.split()), rows)


def _with_rows(family: GaugeMetricFamily | CounterMetricFamily, rows: Rows) -> Metric:
    for *label_values, value in rows:
        family.add_metric(list(map(str, label_values)), float(value))
    return family
