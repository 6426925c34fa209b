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
    """Where a job's seconds went. Preparing overlaps decoding, so the sum may exceed the job's whole time."""

    admission: float = 0
    #: Time in the queue, plus time spent prepared and waiting for the first batch.
    queue: float = 0
    load: float = 0
    prepare: float = 0
    #: The summed durations of the batches that held any of the job's pieces.
    decode: float = 0
    finalize: float = 0


class PartTimings(Timings):
    """The seconds that a worker reports for a part, and that a job's record adds up."""

    #: The share of the time in which workers were running the unit: in batches and between them, but not loading it.
    #: Unlike the stages' times, no second counts for two jobs.
    busy: float = 0


class JobInfo(BaseModel):
    """A job as its record shows it. Times are Unix seconds on Redis's clock."""

    id: str
    task: str
    unit: str
    priority: Priority
    state: State
    #: The recording's file name, or its URL without secrets.
    file: str | None = None
    #: The name of the API key that sent the job.
    owner: str | None = None
    #: The task of each step in the job's `then`.
    steps: list[str] = []
    #: The step that the job has reached, from 1. Zero is the job's own task.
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
    #: When the job was last retried, and when its transcript was last corrected.
    retried: float | None = None
    edited: float | None = None
    timings: Timings = Timings()
    #: The job's own share of its workers' time, as in `PartTimings.busy`.
    busy_seconds: float = 0
    #: The seconds of the job's time in the queue that were due to its worker starting or loading a unit, by cause.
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
    #: Whether `min_warm` or a client's hold keeps the unit loaded.
    kept: bool = False
    #: How long the unit may idle before it is evicted. Zero is for ever.
    idle_seconds: float = 0
    #: How many typical pieces the unit's next batch may hold. None until it has run a job.
    batch_size: int | None = None


class MemoryStatus(BaseModel):
    """The whole device's memory in bytes, with what other programs use."""

    used: int
    free: int
    total: int


class SpeakerCacheStatus(BaseModel):
    entries: int = 0
    bytes: int = 0
    #: The setting `speaker_cache.max_bytes`.
    budget: int = 0
    hits: int = 0
    misses: int = 0


class StageCounts(BaseModel):
    """How many jobs are in each stage. A job whose parts are in several stages counts in the last of them."""

    preparing: int = 0
    ready: int = 0
    decoding: int = 0
    finalizing: int = 0


class Stages(StageCounts):
    #: The reason for the stage arbiter's last choice.
    reason: str | None = None


class JobCounts(StageCounts):
    #: The jobs that have been accepted and have not ended.
    active: int = 0
    #: The jobs that wait for a device or run on one.
    backlog: int = 0


class AdmissionStatus(BaseModel):
    counts: JobCounts
    #: The admission limits that are turned on, by their settings' names.
    limits: dict[str, int]
    #: The limits that have been reached, and now hold new jobs back.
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
    #: The units whose queues the worker reads.
    units: list[str]
    #: The model that the worker runs for each unit.
    models: dict[str, UnitModel] = {}
    policy: ResidencySettings
    resident: list[ResidentUnit] = []
    loading: str | None = None
    memory: MemoryStatus | None = None
    healthy: bool = True
    #: Why the worker isn't healthy.
    fault: str | None = None
    #: The seconds for which `evict --hold` still keeps the worker from loading a unit.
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
    #: The URL prefixes under which the client may name audio instead of uploading it.
    input_roots: list[str]
    is_admin: bool = False
    #: The key's quota, or 0 if it has none. The page refreshes less often for a key that has one.
    requests_per_minute: int = 0
    #: Where the page links an admin to Flower.
    flower_url: str | None = None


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
    #: The rows that this run has finished.
    succeeded: int = 0
    #: The succeeded rows that have warnings.
    warned: int = 0
    #: The rows that an earlier run had finished.
    skipped: int = 0
    #: The skipped rows whose outputs were kept because another manifest has since rerun them with other options.
    kept: int = 0
    failed: int = 0
    #: The files in the output folder that no longer match what the batch asks for. Each is logged.
    stale: int = 0
    #: The audio that this run has transcribed or spoken.
    audio_seconds: float = 0
    #: How long this run has taken so far.
    seconds: float = 0
    seconds_left: float | None = None
    #: What the batch is waiting for.
    activity: str | None = None
    #: The path of the manifest that lists the failed rows, once the batch has ended with any.
    report: str | None = None
