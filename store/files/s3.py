"""S3, with a time limit on every request."""

import asyncio
import errno
from typing import Any

from fsspec.asyn import sync_wrapper
from s3fs import S3FileSystem

#: For a request with all its retries. One that sends data gets more, as for a link of this speed.
REQUEST_SECONDS = 30
_MIN_BYTES_A_SECOND = 64 * 2**10


class S3(S3FileSystem):  # type: ignore[misc]
    """s3fs has no limit for sending, and multiplies botocore's retries by its own, so a call could last minutes."""

    #: Of a download whose body has been silent for s3fs's `read_timeout`.
    retries = 2

    async def _call_s3(self, method: str, *defaults: Any, **options: Any) -> Any:
        seconds = REQUEST_SECONDS + len(options.get("Body") or b"") / _MIN_BYTES_A_SECOND
        try:
            async with asyncio.timeout(seconds):
                return await super()._call_s3(method, *defaults, **options)
        except TimeoutError:
            # This class is transient to the fleet, and s3fs does not try it again.
            raise ConnectionAbortedError(errno.ECONNABORTED, f"no answer within {seconds:.0f} s") from None

    call_s3 = sync_wrapper(_call_s3)
