"""The name of every key of ours in Redis."""

from speechfleet.contract.limits import MAX_JOB_ID_CHARACTERS

PREFIX = "speechfleet:"

#: Sorted set of `job/part`, by when the lease runs out.
LEASES = f"{PREFIX}leases"
#: Sorted set of files in storage, by when each is due for deletion. A folder's URL ends in a slash.
UPLOADS = f"{PREFIX}uploads"
#: Sorted set of worker ids, by when their presence runs out.
WORKERS = f"{PREFIX}workers"
#: Hash of each unit's kind, tasks and languages, and hash of its built-in voices, as the workers published them.
UNIT_INFO = f"{PREFIX}unit_info"
UNIT_VOICES = f"{PREFIX}unit_voices"
#: Hash of the enrolled voices that have no owner, by their folded names.
VOICES = f"{PREFIX}voices"
STORAGE_URL = f"{PREFIX}storage_url"
#: JSON: the folders and URL prefixes that the workers read.
INPUT_ROOTS = f"{PREFIX}input_roots"
#: Sorted set of the digests of the workers' lists of units, by when a worker last had each.
DECLARATIONS = f"{PREFIX}declarations"
#: Sorted set of `unit/token`, by when the hold runs out.
HOLDS = f"{PREFIX}holds"
#: Exists while a beat is running.
BEAT_ALIVE = f"{PREFIX}beat_alive"
#: The queue of sweep ticks, which every worker reads.
SWEEPS = f"{PREFIX}sweeps"
#: Set of the open jobs that the device is done with.
FINISHING = f"{PREFIX}finishing"
#: Sorted set of the tags of the messages that should be in the queues.
SENT = f"{PREFIX}sent"
#: Sorted set of the jobs that have ended, and that no worker is about to publish.
UNPUBLISHED = f"{PREFIX}unpublished"
#: List of the queue entries that named no job, the newest first.
DEAD_LETTERS = f"{PREFIX}dead_letters"
#: Sorted set of deleted or retried jobs whose earlier results are still in the Redis at `result_url`.
STALE_RESULTS = f"{PREFIX}forgotten"
#: Hash of when recovery last ran, and until when it spares the leases that ran out.
RECOVERY_CLOCK = f"{PREFIX}pulse"
#: Exists for a moment after a worker has searched for lost messages, so that no other does.
LOSS_SEARCH = f"{PREFIX}searched"
#: The workers' settings for admission.
ADMISSION = f"{PREFIX}admission"
#: Sorted sets of the producers that wait for admission: by arrival, and by when each counts as dead.
ADMISSION_QUEUE = f"{PREFIX}line"
ADMISSION_DEADLINES = f"{PREFIX}line_alive"
#: Hash of what is known of each unit: since when its queues have had jobs, when it was served, and its costs.
DEMAND = f"{PREFIX}demand"
#: The last poll of demand, in a fleet that is large enough to share one.
SHARED_DEMAND = f"{PREFIX}board"
#: Hash of the fleet's counters, by `name unit label`.
TOTALS = f"{PREFIX}totals"
#: Stream of the latest loads and evictions.
EVENTS = f"{PREFIX}events"
#: Sorted set of the ended jobs whose webhooks are not yet in the outbox.
WEBHOOKS = f"{PREFIX}webhooks"
#: Sorted set of the webhooks' events, as `time job`, by when each is due.
OUTBOX = f"{PREFIX}outbox"

#: Set of the names of the keys that have jobs.
OWNERS = f"{PREFIX}owners"
#: How long usage is kept.
USAGE_DAYS = 400

#: What a unit's queues start with.
QUEUE = "unit."
#: The header that names the part. A message without it is a bare producer's, and has no record yet.
PART_HEADER = "speechfleet_part"
FORMAT_HEADER = "speechfleet_format"
#: The version of records, messages and parts. docs/reliability.md says when it must change.
FORMAT = 1

#: What kombu and RedBeat keep for us, apart from what they keep for any other app in the database.
UNACKED = f"{PREFIX}unacked"
UNACKED_INDEX = f"{UNACKED}:index"
BEAT = f"{PREFIX}beat:"


def queue_name(unit: str, priority: str = "normal") -> str:
    return f"{QUEUE}{unit}" if priority == "normal" else f"{QUEUE}{unit}.{priority}"


def record(job_id: str) -> str:
    return f"{PREFIX}job:{job_id}"


def log(job_id: str) -> str:
    return f"{PREFIX}log:{job_id}"


def parts(job_id: str) -> str:
    """Hash of what each part has decoded, and of the seams between them."""
    return f"{PREFIX}parts:{job_id}"


def index(name: str, owner: str | None = None) -> str:
    """Sorted set of `unit time id`, for the jobs that ended in this state or for the `open` ones. Or of their `ids`."""
    return f"{PREFIX}index:{name}:{owner}" if owner else f"{PREFIX}index:{name}"


def turns(queue: str) -> str:
    """Hash of the place of each key's last message in a queue."""
    return f"{PREFIX}turns:{queue}"


def usage(day: str) -> str:
    """Hash of the amounts by `key unit name`, and of each key's audio, for a day that is counted from 1970."""
    return f"{PREFIX}usage:{day}"


def counted(token: str) -> str:
    """Exists for a moment after an utterance has been counted."""
    return f"{PREFIX}counted:{token}"


def requests(owner: str) -> str:
    """Sorted set of a key's requests of the last minute."""
    return f"{PREFIX}requests:{owner}"


def voices(owner: str | None) -> str:
    return f"{VOICES}:{owner}" if owner else VOICES


def result(job_id: str) -> str:
    """Celery's own, in the Redis at `result_url`."""
    return f"celery-task-meta-{job_id}"


def declaration(digest: str) -> str:
    """Set of the units in some workers' settings, and of what identifies those workers."""
    return f"{PREFIX}declaration:{digest}"


def supporters(key: str) -> str:
    """Sorted set of the workers whose settings have the value that is published at `key`."""
    return f"{PREFIX}supporters:{key}"


def attempt(job_id: str) -> str:
    """Beside a retried job's result: the time of its last retry."""
    return f"{PREFIX}attempt:{job_id}"


def webhook_event(event: str) -> str:
    """A copy of a job's record, until its webhook is delivered."""
    return f"{PREFIX}outbox:{event}"


def abandoned(digest: str) -> str:
    """List of the jobs of one request to the gateway whose callers hung up and may call again."""
    return f"{PREFIX}abandoned:{digest}"


def admission_signal(job_id: str) -> str:
    """The list that a producer blocks on while it waits for admission."""
    return f"{PREFIX}bell:{job_id}"


def revoked(job_id: str) -> str:
    """Exists while Celery remembers that the job was revoked."""
    return f"{PREFIX}revoked:{job_id}"


def presence(worker_id: str) -> str:
    return f"{PREFIX}worker:{worker_id}"


def worker_leases(worker_id: str) -> str:
    """Hash of the leases of a worker's child, for its parent to renew."""
    return f"{PREFIX}held:{worker_id}"


def worker_state(worker_id: str) -> str:
    """Hash of what outlives a worker's child: counters, batch ceilings, its latest loads, and its device."""
    return f"{PREFIX}tally:{worker_id}"


def pause(worker_id: str) -> str:
    """Exists while a worker may load nothing."""
    return f"{PREFIX}pause:{worker_id}"


def commands(worker_id: str) -> str:
    """A worker's own queue, for its commands."""
    return f"{PREFIX}orders:{worker_id}"


def command_lease(worker_id: str, subject: str) -> str:
    return f"{PREFIX}order:{worker_id}:{subject}"


def backoff(worker_id: str, unit: str) -> str:
    """Exists while a worker backs off from loading a unit ahead."""
    return f"{PREFIX}backoff:{worker_id}:{unit}"


def replies(token: str) -> str:
    return f"{PREFIX}replies:{token}"


def gpu(identity: str) -> str:
    """The lease under which a unit loads on a GPU."""
    return f"{PREFIX}gpu:{identity}"


def size(fingerprint: str) -> str:
    return f"{PREFIX}size:{fingerprint}"


def generation(name_digest: str) -> str:
    """A removed voice's last generation, for a while."""
    return f"{PREFIX}generation:{name_digest}"


def speakers(upload_id: str) -> str:
    """Hash of what each model has derived from one generation of a voice."""
    return f"{PREFIX}speakers:{upload_id}"


def extraction(upload_id: str, model: str) -> str:
    """The lease under which one worker extracts a model's speaker data from a voice."""
    return f"{PREFIX}extraction:{upload_id}:{model}"


#: The Lua scripts' table `K`. For a key that ends in an id, it has the prefix.
FOR_SCRIPTS = {
    "shared_demand": SHARED_DEMAND,
    "demand": DEMAND,
    "demand_seconds": str(30 * 86_400),
    "events": EVENTS,
    "finishing": FINISHING,
    "max_id_characters": str(MAX_JOB_ID_CHARACTERS),
    "declarations": DECLARATIONS,
    # How long a unit stays published after its last worker, if no other has taken that worker's place.
    "unit_seconds": str(7 * 86_400),
    "owners": OWNERS,
    "usage_seconds": str(USAGE_DAYS * 86_400),
    "outbox": OUTBOX,
    "outbox_seconds": str(3 * 86_400),
    "stale_results": STALE_RESULTS,
    "unpublished": UNPUBLISHED,
    "format": str(FORMAT),
    "format_header": FORMAT_HEADER,
    "worker_leases_seconds": "3600",
    "leases": LEASES,
    "admission_queue": ADMISSION_QUEUE,
    "admission_deadlines": ADMISSION_DEADLINES,
    "part_header": PART_HEADER,
    "recovery_clock": RECOVERY_CLOCK,
    "queue": QUEUE,
    "loss_search": LOSS_SEARCH,
    "sent": SENT,
    "sweeps": SWEEPS,
    "totals": TOTALS,
    "unacked": UNACKED,
    "unacked_index": UNACKED_INDEX,
    "uploads": UPLOADS,
    "voices": VOICES,
    "webhooks": WEBHOOKS,
    "workers": WORKERS,
} | {
    name.__name__: name("")
    for name in (
        admission_signal,
        attempt,
        declaration,
        supporters,
        result,
        webhook_event,
        worker_leases,
        index,
        log,
        commands,
        parts,
        pause,
        presence,
        record,
        revoked,
        speakers,
        turns,
        usage,
        worker_state,
    )
}
