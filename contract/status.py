"""What the fleet says about its jobs and its workers."""

from typing import Any, Literal

from pydantic import BaseModel

from speechfleet.contract.requests import Priority
from speechfleet.contract.settings import ResidencySettings

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
ENDED: frozenset[State] = frozenset({"succeeded", "failed", "cancelled"})


class JobError(BaseModel):
    code: str
    message: str


class JobInfo(BaseModel):
    """A job as its record shows it. Times are Unix seconds on Redis's clock."""

    id: str
    task: str
    unit: str
    priority: Priority
    state: State
    progress: float = 0
    #: What holds up the job, such as a download, and the share of that which is done.
    activity: str | None = None
    activity_progress: float | None = None
    worker: str | None = None
    tries: int = 0
    created: float | None = None
    started: float | None = None
    ended: float | None = None
    metadata: Any = None
    error: JobError | None = None
    result: dict[str, Any] | None = None


class ResidentUnit(BaseModel):
    unit: str
    bytes: int
    idle_for: float
    device: str = "cpu"
    busy: bool = False
    pinned: bool = False
    #: Wanted warm by `min_warm` or a hold.
    kept: bool = False
    #: How long it may idle. Zero is for ever.
    idle_seconds: float = 0


class MemoryStatus(BaseModel):
    """The whole device's, in bytes."""

    used: int
    free: int
    total: int


class SpeakerCacheStatus(BaseModel):
    entries: int = 0
    bytes: int = 0
    hits: int = 0
    misses: int = 0


class WorkerStatus(BaseModel):
    name: str
    device: str
    #: The units whose queues it reads.
    units: list[str]
    policy: ResidencySettings
    resident: list[ResidentUnit] = []
    loading: str | None = None
    memory: MemoryStatus | None = None
    healthy: bool = True
    #: Why it isn't healthy.
    fault: str | None = None
    #: The seconds for which `evict --hold` still keeps it from loading.
    paused_for: float = 0
    loads: int = 0
    evictions: int = 0
    speaker_cache: SpeakerCacheStatus = SpeakerCacheStatus()


class FleetStatus(BaseModel):
    #: Messages waiting, by unit.
    queues: dict[str, int]
    workers: list[WorkerStatus]
    #: Whether a beat is running. Without one, no unit is evicted for idleness or loaded ahead.
    beat: bool
    #: The units that a client holds warm.
    holds: list[str] = []
