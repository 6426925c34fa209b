"""Telling a transient fault, such as an outage, from one that would only come again."""

import errno
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

_TRANSIENT_ERRNOS = frozenset(
    getattr(errno, name)
    for name in ("EBUSY", "EHOSTDOWN", "EHOSTUNREACH", "EIO", "EMFILE", "ENETDOWN", "ENETUNREACH", "ESTALE")
)
_HTTPX = ("NetworkError", "RemoteProtocolError", "TimeoutException")
#: The exceptions that mean a network fault, by module. Each library has its own, with no common base class.
_TRANSIENT_CLASSES = {
    "builtins": ("ConnectionError", "TimeoutError"),
    "socket": ("gaierror",),
    "http.client": ("IncompleteRead",),
    "asyncio": ("IncompleteReadError",),
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    "botocore.exceptions": ("ConnectionError", "HTTPClientError", "IncompleteReadError"),
    **dict.fromkeys(("httpcore", "httpcore2", "httpx", "httpx2"), _HTTPX),
    "redis": ("ConnectionError", "TimeoutError"),
    "requests": ("ConnectionError", "Timeout"),
    "urllib3.exceptions": ("TimeoutError",),
}
_BAD_CERTIFICATE = {"ssl": ("SSLCertVerificationError",)}


def is_transient(error: BaseException) -> bool:
    if any(is_instance(each, _BAD_CERTIFICATE) for each in causes(error)):
        return False
    for each in causes(error):
        if status := http_status(each):
            return status in (408, 429) or status >= 500
        if is_instance(each, _TRANSIENT_CLASSES) or (
            isinstance(each, OSError) and each.errno in _TRANSIENT_ERRNOS
        ):
            return True
    return is_disk_full(error)


def is_instance(error: BaseException, classes: Mapping[str, Sequence[str]]) -> bool:
    """`isinstance` for classes given by module and name. Nothing is imported: an unloaded module raised no error."""
    for module, names in classes.items():
        with suppress(KeyError, AttributeError):
            if isinstance(error, operator.attrgetter(*names)(sys.modules[module])):
                return True
    return False


def is_disk_full(error: BaseException) -> bool:
    return any(
        isinstance(each, OSError) and each.errno in (errno.ENOSPC, errno.EDQUOT) for each in causes(error)
    )


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error and the chain of its causes. urllib keeps its cause in `reason`, and httpcore in its first argument."""
    found: object = error
    for _ in range(10):
        if not isinstance(found, BaseException):
            return
        yield found
        found = found.__cause__ or getattr(found, "reason", None) or next(iter(found.args), None)


def http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore keeps the response as a dict.
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(response, "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) and status >= 400 else None
