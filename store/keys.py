"""The names of all the fleet's keys in Redis.

The strings are a stored format, so some differ from the names that the code has for them.
"""

from speechfleet.contract.limits import MAX_JOB_ID_CHARACTERS

PREFIX = "speechfleet:"

#: Sorted set of `job/part`, by when the lease expires. A part with no holder has minus the time to resend it.
LEASES = f"{PREFIX}leases"
#: Sorted set of files in storage, by when each is due for deletion. A folder's URL ends in a slash.
UPLOADS = f"{PREFIX}uploads"
#: Sorted set of worker ids, by when each worker's presence expires.
WORKERS = f"{PREFIX}workers"
#: Hash of each unit's kind, tasks and languages, as the workers published them.
UNIT_INFO = f"{PREFIX}unit_info"
#: Hash of each unit's built-in voices.
UNIT_VOICES = f"{PREFIX}unit_voices"
#: Hash of the enrolled voices that have no owner, by their folded names.
VOICES = f"{PREFIX}voices"
#: The workers' `storage_url`.
STORAGE_URL = f"{PREFIX}storage_url"
#: JSON: the folders and URL prefixes that the workers read.
INPUT_ROOTS = f"{PREFIX}input_roots"
#: Sorted set of the digests that name the `declaration` keys, by when a worker last published each.
DECLARATIONS = f"{PREFIX}declarations"
#: Sorted set of `unit/token`, by when the hold expires.
HOLDS = f"{PREFIX}holds"
#: Exists while a beat is running.
BEAT_ALIVE = f"{PREFIX}beat_alive"
#: The queue of sweep ticks, which every worker reads.
SWEEPS = f"{PREFIX}sweeps"
#: Set of the open jobs that need the device no more, and so don't count as backlog.
FINISHING = f"{PREFIX}finishing"
#: Sorted set of the tags of the messages that should be in the queues.
SENT = f"{PREFIX}sent"
#: Sorted set of the jobs that have ended, and that no worker is about to publish.
UNPUBLISHED = f"{PREFIX}unpublished"
#: List of the queue entries that named no job, the newest first.
DEAD_LETTERS = f"{PREFIX}dead_letters"
#: Sorted set of deleted or retried jobs whose earlier results are still in the Redis at `result_url`.
STALE_RESULTS = f"{PREFIX}forgotten"
#: Hash of when recovery last ran, and until when it spares expired leases after an outage.
RECOVERY_CLOCK = f"{PREFIX}pulse"
#: Exists for a moment after a worker has searched for lost messages, so that no other does.
LOSS_SEARCH = f"{PREFIX}searched"
#: The workers' settings for admission.
ADMISSION = f"{PREFIX}admission"
#: Sorted set of the producers that wait for admission, by arrival.
ADMISSION_QUEUE = f"{PREFIX}line"
#: Sorted set of the same producers, by when each counts as dead.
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
#: Set of the webhook receivers that have events in their queues.
RECEIVERS = f"{PREFIX}receivers"

#: Hash of the audio seconds that each key's open jobs reserve of its daily quota.
RESERVED = f"{PREFIX}reserved"
#: Set of the names of the keys that have jobs.
OWNERS = f"{PREFIX}owners"
#: How long each day's usage is kept.
USAGE_DAYS = 400

#: The prefix of every unit's queues.
QUEUE = "unit."
#: The header that names the part. A message without it is a bare producer's, and has no record yet.
PART_HEADER = "speechfleet_part"
FORMAT_HEADER = "speechfleet_format"
#: The version of records, messages and parts. docs/reliability.md says when it must change.
FORMAT = 1

#: The fleet's own names for kombu's and RedBeat's keys, so that no other app in the database shares them.
UNACKED = f"{PREFIX}unacked"
UNACKED_INDEX = f"{UNACKED}:index"
BEAT = f"{PREFIX}beat:"


def queue_name(unit: str, priority: str = "normal") -> str:
    return f"{QUEUE}{unit}" if priority == "normal" else f"{QUEUE}{unit}.{priority}"


def record(job_id: str) -> str:
    """Hash of a job's record. jobs/fields.py lists its fields."""
    return f"{PREFIX}job:{job_id}"


def log(job_id: str) -> str:
    """Stream of a job's segments or sentences as they are made, and of its end."""
    return f"{PREFIX}log:{job_id}"


def parts(job_id: str) -> str:
    """Hash of what each part has decoded, and of the seams between them."""
    return f"{PREFIX}parts:{job_id}"


def index(name: str, owner: str | None = None) -> str:
    """Sorted set of `unit time id` for the jobs in an index: `open`, or an outcome. The index `ids` has bare ids."""
    return f"{PREFIX}index:{name}:{owner}" if owner else f"{PREFIX}index:{name}"


def round_robin(queue: str) -> str:
    """Hash of the position of each key's last message in a queue, for round robin between keys."""
    return f"{PREFIX}turns:{queue}"


def usage(day: str) -> str:
    """Hash of one day's amounts by `key unit name`, and of each key's audio seconds. Days count from 1970."""
    return f"{PREFIX}usage:{day}"


def counted(token: str) -> str:
    """Exists for a moment after a dictation's utterance is added to usage, so that a repeated call adds nothing."""
    return f"{PREFIX}counted:{token}"


def requests(owner: str) -> str:
    """Sorted set of a key's requests of the last minute."""
    return f"{PREFIX}requests:{owner}"


def sessions(owner: str) -> str:
    """Sorted set of the tokens of a key's live sessions, by when each expires."""
    return f"{PREFIX}sessions:{owner}"


def voices(owner: str | None) -> str:
    return f"{VOICES}:{owner}" if owner else VOICES


def result(job_id: str) -> str:
    """A job's Celery result, in the Redis at `result_url`."""
    return f"celery-task-meta-{job_id}"


def declaration(digest: str) -> str:
    """Set of the units in some workers' settings, and of what identifies those workers."""
    return f"{PREFIX}declaration:{digest}"


def supporters(key: str) -> str:
    """Sorted set of the workers whose settings have the value that is published at `key`."""
    return f"{PREFIX}supporters:{key}"


def attempt(job_id: str) -> str:
    """The time of a job's last retry, kept beside its Celery result as a fencing token."""
    return f"{PREFIX}attempt:{job_id}"


def webhook_event(event: str) -> str:
    """A copy of a job's record, until its webhook is delivered."""
    return f"{PREFIX}outbox:{event}"


def receiver_queue(receiver: str) -> str:
    """List of the due webhook events that wait for one receiver to have room."""
    return f"{PREFIX}receiver:{receiver}"


def abandoned(digest: str) -> str:
    """List of the jobs whose HTTP callers hung up, by the request's digest, so that its retry can adopt one."""
    return f"{PREFIX}abandoned:{digest}"


def admission_signal(job_id: str) -> str:
    """The list that a producer blocks on while it waits for admission."""
    return f"{PREFIX}bell:{job_id}"


def revoked(job_id: str) -> str:
    """Exists while Celery remembers that the job was revoked."""
    return f"{PREFIX}revoked:{job_id}"


def presence(worker_id: str) -> str:
    """Hash of a running worker's identity and its child's report."""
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
    """The token of the one command that a worker may carry out for a subject, such as a unit."""
    return f"{PREFIX}order:{worker_id}:{subject}"


def backoff(worker_id: str, unit: str) -> str:
    """Exists while a worker backs off from loading a unit ahead."""
    return f"{PREFIX}backoff:{worker_id}:{unit}"


def replies(token: str) -> str:
    """List that holds a worker's reply to the sender of this token."""
    return f"{PREFIX}replies:{token}"


def gpu(identity: str) -> str:
    """The lease under which a unit loads on a GPU."""
    return f"{PREFIX}gpu:{identity}"


def size(fingerprint: str) -> str:
    """The measured memory size of a model on one type of device."""
    return f"{PREFIX}size:{fingerprint}"


def generation(name_digest: str) -> str:
    """The last generation of a removed voice, so that a new voice of that name continues the count."""
    return f"{PREFIX}generation:{name_digest}"


def speakers(upload_id: str) -> str:
    """Hash of each model's speaker cache entry for one generation of a voice."""
    return f"{PREFIX}speakers:{upload_id}"


def extraction(upload_id: str, model: str) -> str:
    """The lease under which one worker extracts a model's speaker data from a voice."""
    return f"{PREFIX}extraction:{upload_id}:{model}"


#: The table `K` in Lua scripts. For a key that ends in an id, `K` has the prefix.
LUA_CONSTANTS = {
    "shared_demand": SHARED_DEMAND,
    "demand": DEMAND,
    # How long a fleet-wide key outlives its last write.
    "stale_seconds": str(30 * 86_400),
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
    "receivers": RECEIVERS,
    "reserved": RESERVED,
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
        receiver_queue,
        record,
        revoked,
        speakers,
        round_robin,
        usage,
        worker_state,
    )
}
