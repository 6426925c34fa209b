"""Commands to one worker, from the sweep or from an operator, and the leases that make a late one harmless."""

from enum import StrEnum, auto

from pydantic import BaseModel

from speechfleet.contract.names import fold
from speechfleet.store import keys
from speechfleet.store.redis.client import Redis, run_script


class Action(StrEnum):
    EVICT_IF_IDLE = auto()
    EVICT_IF_MEMORY_IS_SHORT = auto()
    LOAD_AHEAD = auto()
    #: An eviction that an operator asked for. Unlike the sweep's, it doesn't depend on idleness or free memory.
    EVICT = auto()
    #: Replace a child that has no unit, but still holds the memory that failed loads left behind.
    REPLACE_CHILD = auto()


class WorkerCommand(BaseModel):
    """A command is carried out only while its lease holds its token, so a late or repeated one does nothing."""

    action: Action
    worker_id: str
    #: For EVICT, None means every unit.
    unit: str | None
    token: str
    #: For EVICT_IF_IDLE, the copies that must stay in the fleet.
    keep: int = 0
    #: For EVICT, how long the worker then loads nothing.
    pause_seconds: float = 0

    @property
    def lease(self) -> str:
        """The Redis key of the command's lease. Sweep commands share one for each unit, and each EVICT has its own."""
        subject = self.token if self.action == Action.EVICT else fold(self.unit or "")
        return keys.command_lease(self.worker_id, subject)


class Evicted(BaseModel):
    """A worker's answer to `evict`."""

    worker_id: str
    units: list[str]
    #: The child that is about to be replaced. Its memory is free once another has taken its place.
    leaving_pid: int | None


class Commands:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def lease(self, command: WorkerCommand, seconds: int) -> bool:
        """Take a command's lease. Returns False if the worker already has a command for that unit."""
        return bool(self._redis.set(command.lease, command.token, nx=True, ex=seconds))

    def renew(self, command: WorkerCommand, seconds: int) -> None:
        self._redis.expire(command.lease, seconds)

    def is_current(self, command: WorkerCommand) -> bool:
        return bool(self._redis.get(command.lease) == command.token)

    def end(self, command: WorkerCommand) -> None:
        run_script(self._redis, "end_lease", [command.lease], command.token)

    def begin_eviction(self, command: WorkerCommand) -> bool:
        """Consume the command's lease. Returns whether it was current and the fleet can spare this copy of the unit."""
        script_keys = [command.lease, keys.presence(command.worker_id), keys.WORKERS, keys.HOLDS]
        args = (
            command.token,
            f",{fold(command.unit or '')},",
            command.keep,
            int(command.action == Action.EVICT_IF_IDLE),
        )
        return bool(run_script(self._redis, "begin_eviction", script_keys, *args))
