"""The sweep: sending workers the commands that the eviction policy decides on. Workers check each one again."""

import uuid

from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.dispatch import send_command
from speechfleet.scheduler.policy.eviction import decide
from speechfleet.store.fleet.commands import Commands, WorkerCommand
from speechfleet.store.fleet.holds import held_units
from speechfleet.store.fleet.presence import Presence
from speechfleet.store.redis.client import Redis

#: How long a command stays valid while it waits behind the worker's running job. No duplicate is sent meanwhile.
_COMMAND_LEASE_SECONDS = 120


def sweep(app: FleetApp, redis: Redis) -> None:
    commands = Commands(redis)
    for each in decide(Presence(redis).workers(), held_units(redis)):
        token = uuid.uuid4().hex
        command = WorkerCommand(
            action=each.action, worker_id=each.worker_id, unit=each.unit, keep=each.keep, token=token
        )
        if commands.lease(command, _COMMAND_LEASE_SECONDS):
            send_command(app, redis, command)
