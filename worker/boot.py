"""Hooking the fleet into a Celery worker: its parent's boot steps, and its child's start."""

import gc
import logging
import multiprocessing
import os
import signal
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from celery import bootsteps
from celery.exceptions import Ignore, Terminated, WorkerLostError
from celery.worker.consumer import Consumer
from celery.worker.control import Panel, revoke
from celery.worker.request import Request
from celery.worker.state import REVOKE_EXPIRES, reserved_requests
from kombu.asynchronous import set_event_loop
from kombu.utils.functional import maybe_list
from redis import RedisError

from speechfleet.contract.cards import find_cards
from speechfleet.contract.config import config_path
from speechfleet.contract.errors import SettingsError
from speechfleet.contract.names import find_unit, suggest
from speechfleet.contract.room import check_room
from speechfleet.contract.settings import Settings
from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.routing import ArbiterOrder, own_queue, queue_names, read_queue_name
from speechfleet.scheduler.screening import SCREEN_COMMAND
from speechfleet.store import keys
from speechfleet.store.connection import connect, redis_url
from speechfleet.store.presence import Identity
from speechfleet.store.warmth import Warmth
from speechfleet.worker.executor import WAITED, Executor
from speechfleet.worker.gate import Gate
from speechfleet.worker.heartbeat import Heartbeat
from speechfleet.worker.publisher import HIDDEN, shown_for
from speechfleet.worker.threads import limit_heaps, limit_libraries, usable_cores

#: How the parent tells its child who they are. Unlike memory, the environment survives `spawn`.
_IDENTITY_VARIABLE = "_SPEECHFLEET_WORKER"
_POOL_CHECK_SECONDS = 0.25
_REPLACE = "replace me"


class FleetStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """It starts before the pool, so it stops after it: leases are renewed all through a warm shutdown."""

    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        app: FleetApp = worker.app
        if worker.concurrency != 1:
            raise SettingsError(
                "invalid_settings", "A worker's concurrency must be 1. Start one for each device."
            )
        settings, units = app.settings, _select_queues(app)
        check_room(settings, units, _known_sizes(settings, units))
        identity = Identity(
            id=uuid.uuid4().hex,
            name=worker.hostname.removeprefix("celery@"),
            hostname=worker.hostname,
            device=app.settings.device,
            units=units,
            policy=settings.residency,
            min_warm={name: settings.units[name].min_warm for name in units if settings.units[name].min_warm},
        )
        for queue in (keys.orders(identity.id), keys.SWEEPS):
            app.amqp.queues.select_add(own_queue(queue))
        # The fleet logs each job's end itself, and these would add three lines for every sweep.
        for name in ("celery.app.trace", "celery.worker.strategy"):
            logging.getLogger(name).setLevel(logging.WARNING)
        os.environ[_IDENTITY_VARIABLE] = identity.model_dump_json()
        limit_libraries(threads := app.settings.threads or usable_cores())
        limit_heaps(threads)
        self._heartbeat = Heartbeat(app, identity)
        self._gate = Gate(
            self._heartbeat.board,
            identity,
            settings.arbiter.max_wait_seconds,
            lambda: worker.pool.restart(),
            lambda seconds: setattr(worker.consumer.task_consumer.channel, "brpop_timeout", seconds),
        )
        DiscreetRequest.gate, DiscreetRequest.heartbeat = self._gate, self._heartbeat
        ArbiterOrder.picks = self._gate.queues
        Panel.data["revoke"] = self._revoke
        Panel.data[SCREEN_COMMAND] = lambda _, token, url, name: self._heartbeat.screen(token, url, name)

    def _revoke(self, state: Any, task_id: Any, terminate: bool = False, **options: Any) -> Any:
        """Celery's own command knows of no riders, and would signal the child for a job that has long ended."""
        job_ids = list(map(str, maybe_list(task_id) or []))
        self._heartbeat.note_revoked(job_ids, int(REVOKE_EXPIRES))
        if terminate:
            self._heartbeat.terminate(job_ids)
        return revoke(state, task_id, **options)

    def create(self, worker: Any) -> Heartbeat:
        return self._heartbeat

    def include(self, worker: Any) -> bool:
        self.obj = self.create(worker)
        worker.steps.insert(0, self)
        return True

    def start(self, worker: Any) -> None:
        super().start(worker)
        # Left to itself, Celery takes up to 5 s to replace a child that has ended.
        worker.timer.call_repeatedly(_POOL_CHECK_SECONDS, lambda: worker.pool.maintain_pool())
        worker.timer.call_repeatedly(1, self._gate.recheck_device)

    def close(self, worker: Any) -> None:
        self._heartbeat.begin_closing()
        if not reserved_requests:
            # There is no task to tend the loop for, and a pool that finds one takes half a second to stop.
            set_event_loop(None)

    def terminate(self, worker: Any) -> None:
        self.stop(worker)


def _select_queues(app: FleetApp) -> list[str]:
    """Read every queue of each unit that has any among those asked for, and no other. Gives those units."""
    known = app.settings.units
    units: dict[str, None] = {}
    for queue in app.amqp.queues.consume_from:
        name, _ = read_queue_name(queue) or (queue, "")
        if (unit := find_unit(name, known)) is None:
            raise SettingsError("invalid_settings", f"{queue!r} is no unit's queue{suggest(name, known)}")
        units[unit] = None
    app.amqp.queues.select([queue for unit in units for queue in queue_names(unit)])
    return list(units)


def _is_fleet_worker() -> bool:
    """Celery's signals are the whole process's, so they also come from the worker of a user's own app."""
    return _IDENTITY_VARIABLE in os.environ


def _known_sizes(settings: Settings, units: list[str]) -> dict[str, int]:
    """What the fleet has measured, where the worker's device is known without touching it."""
    if not settings.residency.max_bytes:
        return {}
    device = settings.device
    if device == "auto":
        device = "cuda" if find_cards() else "cpu"
    on_device = [name for name in units if settings.units[name].device in (None, "auto", device)]
    with suppress(RedisError), connect(redis_url(settings), retries=1) as redis:
        return {name: Warmth(redis).size(settings.units[name], device) or 0 for name in on_device}
    return {}


@contextmanager
def despite_sigterm() -> Iterator[None]:
    """systemd and others signal the child too. It is the parent that stops it, once its part is done."""
    child = os.getpid()

    def end_if_forked(number: int, _: object) -> None:
        if os.getpid() != child:  # A function's own pool is stopped this way.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    before = signal.signal(signal.SIGTERM, end_if_forked)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def end_task(app: FleetApp) -> NoReturn:
    """The outcome is in the record, so Celery must publish none. What it is told instead reaches the parent."""
    raise Ignore(_REPLACE if executor(app).steward.spent else None)


@cache
def executor(app: FleetApp) -> Executor:
    """The child's one executor."""
    # Last on the path, so that a user's loader is found beside the settings but shadows nothing.
    config = config_path()
    sys.path += [str(folder) for folder in (*([config.parent] if config else []), Path.cwd())]
    return Executor(app, Identity.model_validate_json(os.environ[_IDENTITY_VARIABLE]))


def start_child(app: FleetApp) -> None:
    if _is_fleet_worker():
        # Celery logs a failed chord with its member's message, which may quote the job's input.
        logging.getLogger("celery.backends.redis").addFilter(
            lambda line: not str(line.msg).startswith("Chord ")
        )
        # Python lets no daemon have children, and a user's function may want a pool of its own.
        vars(multiprocessing.current_process())["_config"]["daemon"] = False
        executor(app)
        # Each load and eviction collects garbage, and none of what exists by now will ever be any.
        gc.freeze()


def end_child(app: FleetApp, exit_status: int | None) -> None:
    if _is_fleet_worker():
        executor(app).steward.close()
        # billiard would sleep for a second first, which every command with an embedded fleet would wait out.
        os._exit(exit_status if isinstance(exit_status, int) else 0)


class FleetConsumer(Consumer):  # type: ignore[misc]
    def on_unknown_task(self, body: Any, message: Any, exc: Exception) -> None:
        """A newer client's job must wait for a newer worker. Celery would publish a failure."""
        if keys.PART_HEADER in (headers := message.headers or {}):
            DiscreetRequest.heartbeat.pass_on(headers["id"], headers[keys.PART_HEADER])
            message.ack_log_error(logging.getLogger(__name__), self.connection_errors)
        else:
            super().on_unknown_task(body, message, exc)


class DiscreetRequest(Request):  # type: ignore[misc]
    """A message as the parent sees it. Whoever sent it, its arguments stay out of logs, events and `inspect`."""

    gate: ClassVar[Gate]
    heartbeat: ClassVar[Heartbeat]

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        queue = self.delivery_info.get("routing_key") or ""
        unit, _ = read_queue_name(queue) or ("", "")
        self._argsrepr, self._kwargsrepr = HIDDEN, shown_for(unit)
        self.request_dict.update(argsrepr=HIDDEN, kwargsrepr=self._kwargsrepr)
        self.request_dict[WAITED] = self.gate.waited(queue)
        # At a producer's time limit, Celery would publish an outcome beside the record's.
        self.time_limits = (None, None)

    def revoked(self) -> bool:
        """A wake-up holds no callbacks or chord, so it is the child that ends its job, from the record."""
        return keys.PART_HEADER not in self.request_dict and bool(super().revoked())

    def on_failure(self, exc_info: Any, *args: Any, **options: Any) -> None:
        """This comes before the acknowledgement, and so before the next message is fetched."""
        error = getattr(exc_info.exception, "exc", exc_info.exception)
        if isinstance(error, Ignore) and _REPLACE in error.args:
            self.gate.replace_child()
        elif isinstance(error, WorkerLostError | Terminated):
            self.heartbeat.recover_child(self.worker_pid)
        super().on_failure(exc_info, *args, **options)

    def cancel(self, pool: Any, signal: Any = None, emit_retry: bool = True) -> None:
        """For a cold shutdown. A busy child ignores SIGTERM, and Celery must write no state beside the record."""
        super().cancel(pool, "SIGKILL", emit_retry=False)
        self.heartbeat.recover_child(self.worker_pid)

    def info(self, safe: bool = False) -> dict[str, Any]:
        info: dict[str, Any] = super().info(safe=True)
        return info
