"""Hooking the fleet into a Celery worker: the boot step that sets up its parent process."""

import logging
import os
import uuid
from contextlib import suppress
from typing import Any

from celery import bootsteps
from celery.worker.state import reserved_requests
from kombu.asynchronous import set_event_loop
from redis import RedisError

from speechfleet.contract.capacity import check_capacity
from speechfleet.contract.errors import SettingsError
from speechfleet.contract.names import find_unit, suggest
from speechfleet.contract.settings import Settings
from speechfleet.contract.status import UnitModel
from speechfleet.contract.units import ModelSettings, UnitSettings
from speechfleet.host.cpus import limit_heaps, limit_libraries, usable_cores
from speechfleet.host.gpus import find_gpus
from speechfleet.host.open_files import allow_open_files
from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.broker import QoS
from speechfleet.scheduler.routing import QueueRanking, own_queue, queue_names, read_queue_name
from speechfleet.store import keys
from speechfleet.store.fleet.declaration import shared_settings
from speechfleet.store.fleet.demand import DemandReader
from speechfleet.store.fleet.loads import Loads
from speechfleet.store.fleet.presence import Identity
from speechfleet.store.redis.client import connect, redis_url
from speechfleet.worker.parent.control import RemoteControl
from speechfleet.worker.parent.heartbeat import Heartbeat
from speechfleet.worker.parent.lease_keeper import LeaseKeeper
from speechfleet.worker.parent.messages import RedactedRequest
from speechfleet.worker.parent.queue_selector import QueueSelector
from speechfleet.worker.parent.replies import keep_partial_replies

#: Passes the worker's `Identity` to Celery's child. The environment survives `spawn`, which a global would not.
IDENTITY_VARIABLE = "_SPEECHFLEET_WORKER"
_POOL_CHECK_SECONDS = 0.25


class FleetStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """A Celery boot step that starts before the pool and stops after it, so leases are renewed in a warm shutdown."""

    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        app: FleetApp = worker.app
        if worker.concurrency != 1:
            raise SettingsError(
                "invalid_settings", "A worker's concurrency must be 1. Start one for each device."
            )
        settings = app.settings
        units = _select_queues(app)
        check_capacity(settings, units, _known_sizes(settings, units))
        identity = Identity(
            id=uuid.uuid4().hex,
            name=worker.hostname.removeprefix("celery@"),
            hostname=worker.hostname,
            device=app.settings.device,
            units=units,
            policy=settings.residency,
            min_warm={name: settings.units[name].min_warm for name in units if settings.units[name].min_warm},
            models={name: _model_of(settings.units[name]) for name in units},
            shared=shared_settings(settings),
        )
        for queue in (keys.commands(identity.id), keys.SWEEPS):
            app.amqp.queues.select_add(own_queue(queue))
        # Hide INFO logs: Celery writes three lines for every sweep, and httpx logs URLs, whose queries may be secret.
        for name in ("celery.app.trace", "celery.worker.strategy", "httpx2"):
            logging.getLogger(name).setLevel(logging.WARNING)
        os.environ[IDENTITY_VARIABLE] = identity.model_dump_json()
        threads = settings.threads or usable_cores()
        limit_libraries(threads)
        limit_heaps(threads)
        allow_open_files(1024)  # A runner may hold 256 jobs, each with its input open.
        redis = connect(redis_url(settings), retries=1)
        keeper = LeaseKeeper(redis, identity.id)
        self._heartbeat = Heartbeat(app, identity, redis, keeper)
        self._selector = QueueSelector(
            DemandReader(redis, identity.id),
            identity,
            settings.arbiter.max_wait_seconds,
            replace_child=lambda: worker.pool.restart(),
            set_poll_seconds=lambda seconds: _prepare_fetch(worker.consumer.task_consumer.channel, seconds),
        )
        RedactedRequest.selector, RedactedRequest.keeper = self._selector, keeper
        QoS.is_on_duty = self._heartbeat.is_on_duty
        QueueRanking.picks = self._selector.queues
        keep_partial_replies()
        RemoteControl(redis, identity.id, keeper, settings.storage).register()

    def create(self, worker: Any) -> Heartbeat:
        return self._heartbeat

    def include(self, worker: Any) -> bool:
        self.obj = self.create(worker)
        worker.steps.insert(0, self)
        return True

    def start(self, worker: Any) -> None:
        super().start(worker)
        # Check the pool often. Left to itself, Celery takes up to 5 s to replace a child that has exited.
        worker.timer.call_repeatedly(_POOL_CHECK_SECONDS, lambda: worker.pool.maintain_pool())
        worker.timer.call_repeatedly(1, self._selector.recheck_device)

    def close(self, worker: Any) -> None:
        self._heartbeat.begin_closing()
        if not reserved_requests:
            # With no task running, the pool doesn't need the event loop, and it stops half a second sooner without it.
            set_event_loop(None)

    def terminate(self, worker: Any) -> None:
        self.stop(worker)


def _prepare_fetch(channel: Any, seconds: float) -> None:
    """Have kombu block for `seconds`, and not on its lists for numeric priorities.

    They would make each fetch four times as costly, and a poll of the demand moves their messages to the main list.
    """
    channel.brpop_timeout = seconds
    channel.priority_steps = [0]


def _model_of(unit: UnitSettings) -> UnitModel:
    return UnitModel(model=unit.title, revision=unit.revision if isinstance(unit, ModelSettings) else None)


def _select_queues(app: FleetApp) -> list[str]:
    """Widen the worker's `--queues` to every priority's queue of the units that they name. Returns those units."""
    known = app.settings.units
    units: dict[str, None] = {}
    for queue in app.amqp.queues.consume_from:
        name, _ = read_queue_name(queue) or (queue, "")
        if (unit := find_unit(name, known)) is None:
            raise SettingsError("invalid_settings", f"{queue!r} is no unit's queue{suggest(name, known)}")
        units[unit] = None
    app.amqp.queues.select([queue for unit in units for queue in queue_names(unit)])
    return list(units)


def _known_sizes(settings: Settings, units: list[str]) -> dict[str, int]:
    """The units' sizes as the fleet has measured them, to check against `max_bytes` without touching the device."""
    if not settings.residency.max_bytes:
        return {}
    device = settings.device
    if device == "auto":
        device = "cuda" if find_gpus() else "cpu"
    on_device = [name for name in units if settings.units[name].device in (None, "auto", device)]
    with suppress(RedisError), connect(redis_url(settings), retries=1) as redis:
        return {name: Loads(redis).size(settings.units[name], device) or 0 for name in on_device}
    return {}
