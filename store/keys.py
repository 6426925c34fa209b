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
