"""Opening a job's audio, but only where the settings allow a job to look."""

import io
import os
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, cast

from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import check_audio_bytes
from speechfleet.store.files.input_roots import is_within
from speechfleet.store.files.storage import open_stored, remote_size
from speechfleet.store.files.transfer import (
    copy_audio,
    input_errors,
    is_http,
    local_path,
    open_http,
    url_name,
)
from speechfleet.store.redis.client import without_secrets
from speechfleet.worker.audio.source import PositionedFile, Source


@contextmanager
def open_input(location: str, roots: Sequence[str]) -> Iterator[Source]:
    """`roots` are the folders and URL prefixes that `location` must lie in."""
    with ExitStack() as stack:
        with input_errors(location):
            if is_http(location):
                source = _fetched(location, roots, stack.enter_context(tempfile.TemporaryFile()))
            elif location.startswith(("/", "file://")):
                source = _local(location, roots)
            else:
                source = _remote(location, roots)
        yield source


def _check(location: str, roots: Sequence[str]) -> None:
    if not is_within(location, roots):
        raise FleetError(
            "invalid_request",
            f"{without_secrets(location)} is outside the worker's input_roots and storage. "
            "Name it by a full path inside them, or add its folder to input_roots.",
        )


def _local(location: str, roots: Sequence[str]) -> Source:
    _check(location, roots)
    path = Path(os.path.realpath(named := local_path(location)))
    name = Path(named).name
    found = path.stat()
    if not stat.S_ISREG(found.st_mode):
        raise FleetError("bad_audio", f"{name} is not a file.")
    check_audio_bytes(found.st_size, name)
    path.open("rb").close()
    return Source(name, partial(_guarded, location, lambda: path.open("rb")))


def _remote(url: str, roots: Sequence[str]) -> Source:
    _check(url, roots)
    name = without_secrets(url).rpartition("/")[2]
    check_audio_bytes(remote_size(url), name)
    return Source(name, partial(_guarded, url, partial(open_stored, url)))


@contextmanager
def _guarded(location: str, open_file: Callable[[], IO[bytes]]) -> Iterator[IO[bytes]]:
    """Open a file whose read errors become `input_missing`, as errors in opening it do."""

    class Guarded(io.RawIOBase):
        def read(self, size: int = -1) -> bytes:
            with input_errors(location):
                return file.read(size)

        def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
            return file.seek(offset, whence)

    with input_errors(location):
        file = open_file()
    with file:
        yield cast(IO[bytes], Guarded())


def _fetched(url: str, roots: Sequence[str], copy: IO[bytes]) -> Source:
    _check(url, roots)
    name = url_name(url)
    with open_http(url, partial(_check, roots=roots)) as response:
        copy_audio(response, name, copy.write)
    copy.flush()
    # The temporary file has no name to reopen it by, and several threads may read it.
    read_at, size = partial(os.pread, copy.fileno()), copy.tell()
    return Source(name, lambda: io.BufferedReader(PositionedFile(read_at, lambda: size)))
