"""S3, with a time limit on every request."""

import asyncio
import errno
from typing import Any

from fsspec.asyn import sync_wrapper
from s3fs import S3FileSystem

#: The timeout of one request with all its retries. An upload also gets its size divided by `_MIN_BYTES_PER_SECOND`.
REQUEST_SECONDS = 30
_MIN_BYTES_PER_SECOND = 64 * 2**10


class S3(S3FileSystem):  # type: ignore[misc]
    """s3fs with a timeout on each request. Plain s3fs has none for uploads, and its retries can take minutes."""

    #: The retries of a download whose body has stalled for s3fs's `read_timeout`.
    retries = 2

    async def _call_s3(self, method: str, *defaults: Any, **options: Any) -> Any:
        seconds = REQUEST_SECONDS + len(options.get("Body") or b"") / _MIN_BYTES_PER_SECOND
        try:
            async with asyncio.timeout(seconds):
                return await super()._call_s3(method, *defaults, **options)
        except TimeoutError:
            # The fleet treats this error class as transient, and s3fs does not retry it.
            raise ConnectionAbortedError(errno.ECONNABORTED, f"no answer within {seconds:.0f} s") from None

    call_s3 = sync_wrapper(_call_s3)
