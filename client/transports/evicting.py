"""Sending workers the command to evict units, and waiting until their memory is free."""

import math
import time
import uuid
from collections.abc import Sequence

from speechfleet.contract.errors import FleetError, WaitTimeout
from speechfleet.contract.names import find_unit, suggest
from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.dispatch import send_command
from speechfleet.store.fleet.commands import Action, Commands, Evicted, WorkerCommand
from speechfleet.store.fleet.presence import Presence, Worker
from speechfleet.store.fleet.replies import wait_for_reply
from speechfleet.store.redis.client import Redis

_COMMAND_LEASE_SECONDS = 8
_REPLY_TIMEOUT_SECONDS = 0.5
_REPLACEMENT_POLL_SECONDS = 0.02


def choose_workers(workers: Sequence[Worker], unit: str | None, name: str | None) -> list[Worker]:
    named = [each for each in workers if name in (None, each.identity.name, each.identity.hostname)]
    if name is not None and not named:
        hint = suggest(name, [each.identity.name for each in workers])
        raise FleetError("unknown_worker", f"No worker {name!r} is running{hint}")
    return [each for each in named if unit is None or find_unit(unit, each.identity.units)]


def evict_units(
    app: FleetApp,
    redis: Redis,
    workers: Sequence[Worker],
    unit: str | None,
    pause: float,
    timeout: float | None,
) -> list[tuple[str, list[str]]]:
    """Returns each worker's name with the units that it evicted, once all memory is free or its worker has died."""
    leases = Commands(redis)
    presence = Presence(redis)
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
            leases.lease(command, _COMMAND_LEASE_SECONDS)
            send_command(app, redis, command)
        while waiting := [each for each in presence.workers(list(names)) if not _is_done(each, answers)]:
            if time.monotonic() > deadline:
                busy = ", ".join(each.identity.name for each in waiting)
                done = ", ".join(names[id] for id in answers) or "No worker"
                raise WaitTimeout(
                    "wait_timeout", f"Still busy after {timeout:g} s: {busy}. {done} has obeyed."
                )
            if pause:
                # Workers that have already evicted must not load again while the others are still busy.
                for id in answers:
                    presence.pause(id, max(pause, _COMMAND_LEASE_SECONDS))
            # Each command's lease is short and renewed here, so that the command expires if this client dies.
            for command in commands:
                leases.renew(command, _COMMAND_LEASE_SECONDS)
            if all(each.identity.id in answers for each in waiting):
                time.sleep(_REPLACEMENT_POLL_SECONDS)
            elif answer := wait_for_reply(redis, token, Evicted, _REPLY_TIMEOUT_SECONDS):
                answers[answer.worker_id] = answer
    finally:
        for command in commands:
            leases.end(command)
        if pause:
            for id in answers:
                presence.pause(id, pause)
    return [(name, answers[id].units) for id, name in names.items() if id in answers]


def _is_done(worker: Worker, answers: dict[str, Evicted]) -> bool:
    """Whether the worker has answered, and has replaced its device process if it said that it would."""
    answer = answers.get(worker.identity.id)
    return answer is not None and worker.report is not None and worker.report.pid != answer.leaving_pid
