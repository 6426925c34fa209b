"""Telling a fault that may pass, such as an outage, from one that would only come again."""

import errno
import re
from collections.abc import Iterator

_PASSING_ERRNOS = frozenset(
    getattr(errno, name)
    for name in ("EBUSY", "EHOSTDOWN", "EHOSTUNREACH", "EIO", "EMFILE", "ENETDOWN", "ENETUNREACH", "ESTALE")
)
# By name, since each HTTP library has classes of its own, and none need be installed.
_PASSING_CLASSES = re.compile(
    r"(Client)?ConnectionError|Timeout(Error|Exception)?|NetworkError|RemoteProtocolError|HTTPClientError"
    r"|IncompleteRead(Error)?|ClientPayloadError|gaierror"
)


def may_pass(error: BaseException) -> bool:
    for each in causes(error):
        if status := http_status(each):
            return status in (408, 429) or status >= 500
        if "Cert" in type(each).__name__:
            return False
        if isinstance(each, OSError) and each.errno in _PASSING_ERRNOS:
            return True
        if any(_PASSING_CLASSES.fullmatch(kind.__name__) for kind in type(each).__mro__):
            return True
    return is_disk_full(error)


def is_disk_full(error: BaseException) -> bool:
    return any(
        isinstance(each, OSError) and each.errno in (errno.ENOSPC, errno.EDQUOT) for each in causes(error)
    )


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error and those behind it. urllib keeps its own in `reason`."""
    found: object = error
    for _ in range(10):
        if not isinstance(found, BaseException):
            return
        yield found
        found = found.__cause__ or getattr(found, "reason", None)


def http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(response, "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) and status >= 400 else None
