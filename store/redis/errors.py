"""Telling Redis's errors apart: an outage to wait out, a refusal that waiting won't cure, and a full server."""

import re
import ssl
from collections.abc import Callable, Iterator
from typing import Any

import redis
from redis.exceptions import MasterDownError
from redis.retry import Retry

from speechfleet.contract.errors import FleetUnreachable

#: An error code starts the reply, or follows a colon when a transaction or a Redis 6 script passes it on.
_CODE = re.compile(r"(?:^|: -?)(OOM|MISCONF|READONLY|NOREPLICAS|MASTERDOWN|UNBLOCKED|BUSY) ")


class Unwritable(redis.ConnectionError):
    """Redis answers, but takes no writes for now. Celery, kombu and redis-py all wait out a ConnectionError."""


class DiskFull(Unwritable):
    """Redis can't save to its disk."""


class UnknownMaster(redis.ConnectionError):
    """The Sentinels watch no master of that name."""


#: The errors of a Redis that is up, but can't be used yet.
NOT_READY = (Unwritable, redis.BusyLoadingError)


def recast(error: redis.ResponseError, connection: Any) -> redis.RedisError:
    """Convert an error to the class that says how to handle it. For an outage, also close the connection."""
    found = _CODE.search(str(error))
    code = found[1] if found else None
    if code == "OOM":
        return redis.OutOfMemoryError(str(error))
    if code or isinstance(error, redis.ReadOnlyError | MasterDownError):
        # Disconnect, since unread replies may still arrive on this connection, and the master may have changed.
        connection.disconnect()
        return (DiskFull if code == "MISCONF" else Unwritable)(str(error))
    return error


def refusal_advice(error: BaseException) -> str | None:
    """Advice for the user if the URL is at fault, as with a wrong password. None for an outage."""
    for cause in _causes(error):
        if isinstance(cause, redis.AuthenticationError):
            return "Check the user and password in its URL, where special characters are percent-escaped."
        if isinstance(cause, UnknownMaster):
            return "Check master_name in its URL."
        if isinstance(cause, ssl.SSLCertVerificationError):
            return "Its certificate must name this host, and come from an authority in ssl_ca_certs."
        if isinstance(cause, ssl.SSLError) and re.search(r"ALERT_.*(CERTIFICATE|UNKNOWN_CA)", str(cause)):
            return "It wants a client certificate that it trusts: set ssl_certfile and ssl_keyfile."
    return None


def explain(error: BaseException, where: str) -> FleetUnreachable:
    """The error to show a user for a failure of the Redis at `where`."""
    for cause in _causes(error):
        if isinstance(cause, redis.OutOfMemoryError):
            return FleetUnreachable(
                "redis_full",
                f"Redis at {where} has reached its maxmemory, so it takes no new jobs. Accepted jobs go on. "
                "Raise maxmemory, or lower retention.job_days so that later jobs are kept for less long.",
            )
        if isinstance(cause, DiskFull):
            return FleetUnreachable(
                "redis_full",
                f"Redis at {where} can't write to its disk, so it takes no new jobs. Accepted jobs wait. "
                "Free space on that disk, or see Redis's log for the cause, and don't restart it before then.",
            )
    advice = refusal_advice(error) or "Check redis_url, and that it runs."
    return FleetUnreachable("unreachable", f"Can't use Redis at {where}: {str(error).rstrip('.')}. {advice}")


class RetryUnlessRefused(Retry):
    """A retry policy that stops at a wrong password or certificate, which redis-py would retry as an outage."""

    def call_with_retry(self, do: Callable[[], Any], fail: Any, *args: Any, **options: Any) -> Any:
        def fail_or_stop(error: Exception, *rest: Any) -> None:
            fail(error, *rest)
            if refusal_advice(error):
                raise error

        return super().call_with_retry(do, fail_or_stop, *args, **options)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error and its causes: redis-py wraps the socket's errors, and kombu wraps redis-py's."""
    while error:
        yield error
        inner = error.__cause__ or error.__context__
        # Follow an implicit `__context__` only to an OSError. Any other was merely being handled at the time.
        error = inner if error.__cause__ or isinstance(inner, OSError) else None
