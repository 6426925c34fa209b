"""What a client can ask of residency: keeping a unit loaded, and evicting units."""

import logging
import math
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self

from redis import RedisError

from speechfleet.contract.errors import WaitTimeout
from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.dispatch import send_command
from speechfleet.store.fleet.commands import Action, Commands, Evicted, WorkerCommand
from speechfleet.store.fleet.holds import HOLD_SECONDS, end_hold, renew_hold
from speechfleet.store.fleet.presence import Presence, Worker
from speechfleet.store.fleet.replies import wait_for_reply
from speechfleet.store.redis.client import Redis

logger = logging.getLogger(__name__)

_COMMAND_SECONDS = 8
_REPLY_SECONDS = 0.5
_REPLACEMENT_SECONDS = 0.02


class Hold:
    """Keeps a unit warm until `release`, the end of its `with` block, or the death of this process."""

    def __init__(self, redis: Redis, unit: str, on_release: Callable[["Hold"], None]) -> None:
        self.unit = unit
        self._redis = redis
        self._on_release = on_release
        self._token = uuid.uuid4().hex
        self._released = threading.Event()
        renew_hold(redis, unit, self._token)
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewer.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        if self._released.is_set():
            return
        self._released.set()
        self._renewer.join()
        self._on_release(self)
        # Unrenewed, it ends by itself.
        with suppress(RedisError):
            end_hold(self._redis, self.unit, self._token)

    def _renew(self) -> None:
        while not self._released.wait(HOLD_SECONDS / 4):
            try:
                renew_hold(self._redis, self.unit, self._token)
            except RedisError as error:
                logger.warning("The hold on %s can't be renewed: %s", self.unit, error)


def evict_units(
    app: FleetApp,
    redis: Redis,
    workers: Sequence[Worker],
    unit: str | None,
    pause: float,
    timeout: float | None,
) -> list[tuple[str, list[str]]]:
    """Each worker's name and the units that it evicted, once their memory is free or the worker has died."""
    leases, presence = Commands(redis), Presence(redis)
    token = uuid.uuid4().hex
    names = {worker.identity.id: worker.identity.name for worker in workers}
    commands = [
        WorkerCommand(action=Action.EVICT, worker_id=id, unit=unit, token=token, pause_seconds=pause)
        for id in names
    ]
    answers: dict[str, Evicted] = {}
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    try:
        for command in commands:
            leases.lease(command, _COMMAND_SECONDS)
            send_command(app, redis, command)
        while waiting := [each for each in presence.workers(list(names)) if not _is_done(each, answers)]:
            if time.monotonic() > deadline:
                busy = ", ".join(each.identity.name for each in waiting)
                done = ", ".join(names[id] for id in answers) or "No worker"
                raise WaitTimeout(
                    "wait_timeout", f"Still busy after {timeout:g} s: {busy}. {done} has obeyed."
                )
            # Those who have obeyed must not load again while the others are waited for.
            for id in answers if pause else ():
                presence.pause(id, max(pause, _COMMAND_SECONDS))
            # The commands last only while somebody waits for them.
            for command in commands:
                leases.renew(command, _COMMAND_SECONDS)
            if all(each.identity.id in answers for each in waiting):
                time.sleep(_REPLACEMENT_SECONDS)
            elif answer := wait_for_reply(redis, token, Evicted, _REPLY_SECONDS):
                answers[answer.worker_id] = answer
    finally:
        for command in commands:
            leases.end(command)
        for id in answers if pause else ():
            presence.pause(id, pause)
    return [(name, answers[id].units) for id, name in names.items() if id in answers]


def _is_done(worker: Worker, answers: dict[str, Evicted]) -> bool:
    answer = answers.get(worker.identity.id)
    return answer is not None and worker.report is not None and worker.report.pid != answer.leaving_pid
