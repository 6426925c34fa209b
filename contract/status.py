"""What the fleet says about its jobs and its workers."""

from typing import Any, Literal

from pydantic import BaseModel

from speechfleet.contract.requests import Priority
from speechfleet.contract.settings import ResidencySettings
from speechfleet.contract.units import UnitInfo

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
ENDED: frozenset[State] = frozenset({"succeeded", "failed", "cancelled"})


class JobError(BaseModel):
    code: str
    message: str


class Timings(BaseModel):
    """Where a job's seconds went. Preparing goes on beside decoding, so the sum may pass the job's whole time."""

    admission: float = 0
    #: Time in the queue, plus time spent prepared and waiting for the first batch.
    queue: float = 0
    load: float = 0
    prepare: float = 0
    #: The full duration of each batch that held one of its pieces.
    decode: float = 0
    finalize: float = 0


class JobInfo(BaseModel):
    """A job as its record shows it. Times are Unix seconds on Redis's clock."""

    id: str
    task: str
    unit: str
    priority: Priority
    state: State
    #: The name of the key that sent it.
    owner: str | None = None
    #: The tasks of its steps, and the number of the one that it has reached. Its own task is 0.
    steps: list[str] = []
    step: int = 0
    progress: float = 0
    #: What the job is waiting for, such as a download, and how far that has come.
    activity: str | None = None
    activity_progress: float | None = None
    worker: str | None = None
    tries: int = 0
    created: float | None = None
    started: float | None = None
    ended: float | None = None
    timings: Timings = Timings()
    #: Of its time in the queue, the seconds that its worker spent on something other than jobs, by what that was.
    delays: dict[str, float] = {}
    metadata: Any = None
    error: JobError | None = None
    result: dict[str, Any] | None = None


class Usage(BaseModel):
    """What one key used of one unit on one day, in UTC. Jobs that no named key sent have an empty `key`."""

    key: str
    unit: str
    day: str
    jobs: int = 0
    audio_seconds: float = 0
    characters: int = 0
    tokens: int = 0
    device_seconds: float = 0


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
    #: How many typical pieces its next batch may hold. None until it has run a job.
    batch_size: int | None = None


class MemoryStatus(BaseModel):
    """The whole device's, in bytes."""

    used: int
    free: int
    total: int


class SpeakerCacheStatus(BaseModel):
    entries: int = 0
    bytes: int = 0
    #: Its `max_bytes`.
    budget: int = 0
    hits: int = 0
    misses: int = 0


class StageCounts(BaseModel):
    """The jobs that workers have taken. One that is in several stages counts in the last of them."""

    preparing: int = 0
    ready: int = 0
    decoding: int = 0
    finalizing: int = 0


class Stages(StageCounts):
    #: Why the stage arbiter chose its last step.
    reason: str | None = None


class JobCounts(StageCounts):
    #: Accepted and not yet ended.
    active: int = 0
    #: Waiting for the device, or on it.
    backlog: int = 0


class AdmissionStatus(BaseModel):
    counts: JobCounts
    #: The limits that are on, by their settings' names.
    limits: dict[str, int]
    #: The limits that are reached now.
    blocking: list[str]
    #: Producers that are waiting for admission.
    waiting: int


class UnitModel(BaseModel):
    """What a worker runs for a unit, as its settings name it."""

    model: str
    revision: str | None = None


class WorkerStatus(BaseModel):
    name: str
    device: str
    #: The units whose queues it reads.
    units: list[str]
    #: By unit.
    models: dict[str, UnitModel] = {}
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
    stages: Stages = Stages()
    #: Why the queue arbiter chose the last job.
    queue_reason: str | None = None
    speaker_cache: SpeakerCacheStatus = SpeakerCacheStatus()


class FleetStatus(BaseModel):
    #: Jobs waiting, by unit.
    queues: dict[str, int]
    workers: list[WorkerStatus]
    #: Whether a beat is running. Without one, no unit is evicted for idleness or loaded ahead.
    beat: bool
    #: The units that a client holds warm.
    holds: list[str] = []
    admission: AdmissionStatus


class ClientConfig(BaseModel):
    """What a client that has only a gateway needs to know."""

    #: The name of the caller's key.
    key: str | None
    units: dict[str, UnitInfo]
    #: The URL prefixes under which it may name audio.
    input_roots: list[str]
    is_admin: bool = False
    #: For an admin's page: Flower's address, or else its port on the gateway's host.
    flower_url: str | None = None
    flower_port: int | None = None


class ResidencyEvent(BaseModel):
    time: float = 0
    worker: str
    #: `load` or `evict`.
    action: str
    unit: str
    device: str
    reason: str
    bytes: int
    seconds: float


class BatchStatus(BaseModel):
    """How far a batch has come, and at its end its summary. The counts are of rows, or of a folder's files."""

    total: int = 0
    #: Finished by this run, and how many of those have warnings.
    succeeded: int = 0
    warned: int = 0
    #: Finished by an earlier run, and how many of those stay as another manifest corrected them.
    skipped: int = 0
    kept: int = 0
    failed: int = 0
    #: The files in the folder that are not what the batch now asks for. It logs each one.
    stale: int = 0
    #: The audio that this run has transcribed or spoken, and the run's duration.
    audio_seconds: float = 0
    seconds: float = 0
    seconds_left: float | None = None
    #: What the batch is waiting for.
    activity: str | None = None
    #: The path of the failures' manifest, once the batch has ended with any.
    report: str | None = None
