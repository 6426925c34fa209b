"""The name of every key of ours in Redis."""

PREFIX = "speechfleet:"

#: Sorted set of `job/part`, by when the lease runs out.
LEASES = f"{PREFIX}leases"
#: Sorted set of copied inputs, by when each is due for deletion.
UPLOADS = f"{PREFIX}uploads"
#: Sorted set of worker ids, by when their presence runs out.
WORKERS = f"{PREFIX}workers"
#: Hash of each unit's kind, as the workers published them.
UNITS = f"{PREFIX}units"
STORAGE_URL = f"{PREFIX}storage_url"
#: Sorted set of `unit/token`, by when the hold runs out.
HOLDS = f"{PREFIX}holds"
#: There while a beat is ticking.
BEAT_ALIVE = f"{PREFIX}beat_alive"
#: The queue of sweep ticks, which every worker reads.
SWEEPS = f"{PREFIX}sweeps"

#: What kombu and RedBeat keep for us, apart from what they keep for any other app in the database.
UNACKED = f"{PREFIX}unacked"
BEAT = f"{PREFIX}beat:"


def record(job_id: str) -> str:
    return f"{PREFIX}job:{job_id}"


def log(job_id: str) -> str:
    return f"{PREFIX}log:{job_id}"


def presence(worker_id: str) -> str:
    return f"{PREFIX}worker:{worker_id}"


def held(worker_id: str) -> str:
    """Hash of the leases that a worker's child holds, for its parent to renew."""
    return f"{PREFIX}held:{worker_id}"


def tally(worker_id: str) -> str:
    """Hash of what a worker knows beyond any one child: its counters, and the device that `auto` came to."""
    return f"{PREFIX}tally:{worker_id}"


def pause(worker_id: str) -> str:
    """There while a worker may load nothing."""
    return f"{PREFIX}pause:{worker_id}"


def orders(worker_id: str) -> str:
    """A worker's own queue."""
    return f"{PREFIX}orders:{worker_id}"


def order_lease(worker_id: str, subject: str) -> str:
    return f"{PREFIX}order:{worker_id}:{subject}"


def backoff(worker_id: str, unit: str) -> str:
    """There while a worker doesn't try again to load a unit ahead."""
    return f"{PREFIX}backoff:{worker_id}:{unit}"


def replies(token: str) -> str:
    return f"{PREFIX}replies:{token}"


def card(identity: str) -> str:
    """The lease under which a unit loads on a card."""
    return f"{PREFIX}card:{identity}"


def size(fingerprint: str) -> str:
    return f"{PREFIX}size:{fingerprint}"
