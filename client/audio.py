"""Opening the audio that a caller gives: a path, a URL, bytes or a binary file."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import IO

from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import check_audio_bytes, check_reference_bytes
from speechfleet.contract.urls import without_secrets
from speechfleet.store.files.storage import open_stored, remote_size
from speechfleet.store.files.transfer import input_errors, is_http, local_path, open_http, url_name

Audio = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]


@contextmanager
def open_audio(
    audio: Audio, check_size: Callable[[int, str], None] = check_audio_bytes
) -> Iterator[tuple[IO[bytes], str]]:
    """Yields an open file and its name. Audio whose size is known and too large is refused before it is read."""
    name = audio_name(audio)
    if isinstance(audio, bytes | bytearray | memoryview):
        check_size(memoryview(audio).nbytes, name)
        yield io.BytesIO(audio), name
    elif isinstance(audio, str | os.PathLike):
        location = os.fspath(audio)
        with ExitStack() as stack:
            with input_errors(location):
                file = stack.enter_context(_open(location, name, check_size))
            yield file, name
    elif (
        hasattr(audio, "read")
        and not isinstance(audio, io.TextIOBase)
        and not getattr(audio, "closed", False)
    ):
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


def audio_name(audio: Audio) -> str:
    """The audio's file name, for error messages and for its copy in storage."""
    if not isinstance(audio, str | os.PathLike):
        path = getattr(audio, "name", None)
        return Path(path).name if isinstance(path, str) else "audio"
    location = os.fspath(audio)
    with input_errors(location):
        if is_http(location):
            return url_name(location)
        if _is_remote(location):
            return without_secrets(location).rpartition("/")[2]
        return Path(local_path(location)).name


def reference_size_guard(file_name: str, overhead_bytes: int = 0) -> Callable[[bytes], None]:
    """A callback for `copy_audio` that counts bytes, and raises once a voice's reference recording is too large.

    The first `overhead_bytes` are not counted.
    """
    size = -overhead_bytes

    def count(chunk: bytes) -> None:
        nonlocal size
        size += len(chunk)
        check_reference_bytes(size, file_name)

    return count


def _is_remote(location: str) -> bool:
    return "://" in location and not location.startswith("file://")


def _open(
    location: str, name: str, check_size: Callable[[int, str], None]
) -> AbstractContextManager[IO[bytes]]:
    if is_http(location):
        return open_http(location)
    if _is_remote(location):
        check_size(remote_size(location), name)
        return open_stored(location)
    path = Path(local_path(location))
    check_size(path.stat().st_size, name)
    return path.open("rb")
