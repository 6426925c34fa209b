"""Opening whatever a caller gives as audio."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import IO

from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import check_audio_bytes, check_reference_bytes
from speechfleet.store.files.storage import open_stored, remote_size
from speechfleet.store.files.transfer import input_errors, is_http, local_path, open_http, url_name
from speechfleet.store.redis.client import without_secrets

Audio = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]


@contextmanager
def open_audio(
    audio: Audio, check_size: Callable[[int, str], None] = check_audio_bytes
) -> Iterator[tuple[IO[bytes], str]]:
    """The bytes and their name. What is known to be too large is refused before any of it is read."""
    if isinstance(audio, bytes | bytearray | memoryview):
        check_size(memoryview(audio).nbytes, "audio")
        yield io.BytesIO(audio), "audio"
    elif isinstance(audio, str | os.PathLike):
        location = os.fspath(audio)
        with ExitStack() as stack:
            with input_errors(location):
                opening, name = _open(location, check_size)
                file = stack.enter_context(opening)
            yield file, name
    elif (
        hasattr(audio, "read")
        and not isinstance(audio, io.TextIOBase)
        and not getattr(audio, "closed", False)
    ):
        path = getattr(audio, "name", None)
        name = Path(path).name if isinstance(path, str) else "audio"
        if isinstance(audio, io.IOBase) and audio.seekable():
            start = audio.tell()
            size = audio.seek(0, io.SEEK_END) - start
            audio.seek(start)
            check_size(size, name)
        yield audio, name
    else:
        raise FleetError(
            "invalid_request", "audio must be a path, a URL, bytes, or an open file in binary mode."
        )


def reference_counter(shown: str, beside: int = 0) -> Callable[[bytes], None]:
    """Refuses a voice's reference as it passes the limit."""
    size = -beside

    def count(chunk: bytes) -> None:
        nonlocal size
        check_reference_bytes(size := size + len(chunk), shown)

    return count


def _open(
    location: str, check_size: Callable[[int, str], None]
) -> tuple[AbstractContextManager[IO[bytes]], str]:
    if is_http(location):
        return open_http(location), url_name(location)
    if "://" in location and not location.startswith("file://"):
        name = without_secrets(location).rpartition("/")[2]
        check_size(remote_size(location), name)
        return open_stored(location), name
    path = Path(local_path(location))
    check_size(path.stat().st_size, path.name)
    return path.open("rb"), path.name
