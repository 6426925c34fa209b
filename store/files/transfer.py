"""Copying audio from a path or a URL, within the size limit."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, cast
from urllib.parse import unquote, urlsplit

from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import check_audio_bytes
from speechfleet.contract.transient import causes
from speechfleet.contract.urls import without_secrets

_CHUNK_BYTES = 2**20
_TIMEOUT_SECONDS = 60


def is_http(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def local_path(location: str) -> str:
    """The path in a `file://` URL. The fleet's own URLs are not percent-escaped, but other programs' may be."""
    path = location.removeprefix("file://")
    return path if path == location or os.path.lexists(path) else unquote(path)


def url_name(url: str) -> str:
    return unquote(urlsplit(url).path.rpartition("/")[2]) or "audio"


@contextmanager
def input_errors(location: str) -> Iterator[None]:
    """Turn a failure to read an input into `input_missing`."""
    try:
        yield
    except (FleetError, MemoryError):
        raise
    except Exception as error:  # Each storage library has errors of its own.
        status = getattr(getattr(error, "response", None), "reason_phrase", None)
        reasons = (getattr(cause, "strerror", None) for cause in causes(error))
        reason = status or next(filter(None, reasons), type(error).__name__)
        raise FleetError("input_missing", f"Can't read {without_secrets(location)}: {reason}.") from error


@contextmanager
def open_http(url: str, check_redirect: Callable[[str], None] = lambda _: None) -> Iterator[IO[bytes]]:
    """The response's body. `check_redirect` gets each further URL before it is requested, and may raise."""
    import httpx2

    class Body(io.RawIOBase):
        def read(self, size: int = -1) -> bytes:
            return next(chunks, b"")

    def check(response: Any) -> None:
        if response.has_redirect_location:
            check_redirect(str(response.url.join(response.headers["location"])))

    headers = {"User-Agent": "speechfleet", "Accept-Encoding": "identity"}
    with (
        httpx2.Client(headers=headers, timeout=_TIMEOUT_SECONDS, event_hooks={"response": [check]}) as client,
        client.stream("GET", url, follow_redirects=True) as response,
    ):
        check_audio_bytes(int(response.raise_for_status().headers.get("content-length", 0)), url_name(url))
        chunks = response.iter_raw(_CHUNK_BYTES)
        yield cast(IO[bytes], Body())


def copy_audio(audio: IO[bytes], name: str, *sinks: Callable[[bytes], object]) -> None:
    size = 0
    while True:
        with input_errors(name):
            chunk = audio.read(_CHUNK_BYTES)
        if not chunk:
            return
        size += len(chunk)
        check_audio_bytes(size, name)
        for sink in sinks:
            sink(chunk)
