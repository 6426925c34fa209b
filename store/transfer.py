"""Reading audio from elsewhere, whole and within the limit of size."""

import http.client
import os
import string
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit

from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import check_audio_bytes
from speechfleet.store.connection import without_secrets

_CHUNK_BYTES = 2**20
_TIMEOUT_SECONDS = 60


def is_http(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def local_path(location: str) -> str:
    """The path in a `file://` URL. Ours hold a name as it is, and other programs' escape it."""
    path = location.removeprefix("file://")
    return path if path == location or os.path.lexists(path) else unquote(path)


def url_name(url: str) -> str:
    return unquote(urlsplit(url).path.rpartition("/")[2]) or "audio"


@contextmanager
def reading(location: str) -> Iterator[None]:
    """Turn a failure to read an input into `input_missing`."""
    try:
        yield
    except (FleetError, MemoryError):
        raise
    except Exception as error:  # Each storage library has errors of its own.
        if isinstance(error, HTTPError):
            error.close()
        reason = getattr(error, "strerror", None) or getattr(error, "reason", None) or type(error).__name__
        raise FleetError("input_missing", f"Can't read {without_secrets(location)}: {reason}.") from error


def open_http(url: str, *handlers: urllib.request.BaseHandler) -> IO[bytes]:
    request = urllib.request.Request(
        quote(url, safe=string.punctuation), headers={"User-Agent": "speechfleet"}
    )
    response: http.client.HTTPResponse = urllib.request.build_opener(*handlers).open(
        request, timeout=_TIMEOUT_SECONDS
    )
    try:
        check_audio_bytes(response.length or 0, url_name(url))
    except FleetError:
        response.close()
        raise
    return response


def copy_audio(audio: IO[bytes], name: str, *sinks: Callable[[bytes], object]) -> None:
    size = 0
    while True:
        with reading(name):
            chunk = audio.read(_CHUNK_BYTES)
            # http.client takes a dropped connection for the end of the body.
            if not chunk and isinstance(audio, http.client.HTTPResponse) and audio.length:
                raise ConnectionError(0, "the download was cut short")
        if not chunk:
            return
        size += len(chunk)
        check_audio_bytes(size, name)
        for sink in sinks:
            sink(chunk)
