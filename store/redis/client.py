"""Connecting to Redis, and running the fleet's Lua scripts on it."""

import hashlib
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import redis
from kombu.exceptions import OperationalError
from redis.backoff import ExponentialWithJitterBackoff
from redis.retry import Retry

from speechfleet.contract.settings import Settings
from speechfleet.contract.urls import without_secrets
from speechfleet.store.redis.errors import RetryUnlessRefused, explain
from speechfleet.store.redis.full_memory import FullMemoryRedis, with_digest, with_prelude
from speechfleet.store.redis.pools import make_pool
from speechfleet.store.redis.scripts import assemble

#: The number of retries that redis-py takes to mean no limit.
RETRY_FOR_EVER = -1
#: Matches a folder that can hold a Unix socket, whose path must fit in about 104 bytes and need no escaping in a URL.
_SOCKET_FOLDER = re.compile(r"[A-Za-z0-9_./-]{1,80}")

# The client's type is Any, since redis-py types every reply as possibly awaitable, and each call would need a cast.
Redis = Any


class _Backoff(ExponentialWithJitterBackoff):
    def compute(self, failures: int) -> float:
        # The failure count is capped, since older redis-py releases overflow at 1,024, or 17 minutes into an outage.
        return super().compute(min(failures, 64))


def socket_folder(data_dir: Path) -> Path:
    """The private folder for an embedded fleet's sockets."""
    folder = data_dir.resolve() / "run"
    if not _SOCKET_FOLDER.fullmatch(str(folder)):
        # TMPDIR is ignored, because every process that shares the data_dir must find the same folder.
        digest = hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
        folder = Path(f"/tmp/speechfleet-{os.getuid()}-{digest}")
    return folder


def make_private(folder: Path) -> None:
    """Create a folder that only this user can enter. Raises PermissionError if another user got there first."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise PermissionError(
            f"{folder} belongs to someone else, or is not a folder. Remove it, or change data_dir."
        )
    folder.chmod(0o700)


def redis_url(settings: Settings) -> str:
    return settings.redis_url or f"unix://{socket_folder(settings.data_dir)}/redis.sock"


def result_url(settings: Settings) -> str:
    return settings.result_url or redis_url(settings)


def connect(url: str, retries: int, *, decode: bool = True) -> Redis:
    """A client that retries through an outage, and can still write to a Redis whose memory is full."""
    # A process that retries for ever also waits out a server that came back with the wrong password.
    policy = Retry if retries == RETRY_FOR_EVER else RetryUnlessRefused
    retry = policy(_Backoff(base=0.1, cap=1), retries)
    return FullMemoryRedis.from_pool(make_pool(url, decode_responses=decode, retry=retry))


@contextmanager
def redis_errors(url: str) -> Iterator[None]:
    """Turn an error of Redis into a FleetUnreachable that says what to do."""
    try:
        yield
    except (redis.RedisError, OperationalError) as error:
        raise explain(error, without_secrets(url)) from error


def run_script(
    client: Redis,
    name: str,
    keys: Sequence[str | bytes],
    *args: str | float,
    despite_full_memory: bool = True,
) -> Any:
    """Run the script `name`.lua from one of the store's `lua` folders.

    By default it also runs when Redis has reached `maxmemory`. Without `despite_full_memory`, a full Redis refuses the
    script if its first write needs memory.
    """
    source, digest = _script(name)
    try:
        return _evaluate(client, source, digest, keys, args)
    except redis.OutOfMemoryError:
        if not despite_full_memory:
            raise
        return _evaluate(client, *with_prelude(source), keys, args)


def _evaluate(
    client: Redis, source: str, digest: str, keys: Sequence[str | bytes], args: Sequence[str | float]
) -> Any:
    try:
        return client.evalsha(digest, len(keys), *keys, *args)
    except redis.exceptions.NoScriptError:
        return client.eval(source, len(keys), *keys, *args)


@cache
def _script(name: str) -> tuple[str, str]:
    """A script's source and its digest."""
    return with_digest(assemble(name))
