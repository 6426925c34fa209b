"""Opening a job's audio, but only where the settings allow a job to look."""

import io
import os
import stat
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, cast
from urllib.parse import urlsplit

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
from speechfleet.worker.jobs.postponed import Postponed

#: An input is slow once one access to it has taken this long.
_SLOW_SECONDS = 0.25
#: With this many slow downloads from one server, a process leaves that server's further jobs in the queue for a while.
_MAX_SLOW_DOWNLOADS, _SERVER_WAIT_SECONDS = 16, 5

_downloading: set["Input"] = set()


class Input:
    """A job's audio. Its read errors become `input_missing`, as errors in opening it do."""

    def __init__(self, location: str, roots: Sequence[str]) -> None:
        """`roots` are the folders and URL prefixes that `location` must lie in."""
        self._location, self.roots = location, roots
        #: For each thread that is accessing it, since when.
        self._busy_since: dict[int, float] = {}
        self._is_abandoned = False

    @contextmanager
    def open(self) -> Iterator[Source]:
        with ExitStack() as stack:
            with self._accessing():
                self._check(self._location)
                if is_http(self._location):
                    source = self._downloaded(stack.enter_context(tempfile.TemporaryFile()))
                elif self._location.startswith(("/", "file://")):
                    source = self._local()
                else:
                    source = self._remote()
            yield source

    def waits_for(self) -> str:
        """The job's `activity` while an access is slow, and otherwise nothing."""
        since = min(self._busy_since.copy().values(), default=None)
        is_slow = since is not None and time.monotonic() > since + _SLOW_SECONDS
        return self._activity if is_slow else ""

    def check_server(self) -> None:
        """Raises Postponed if its server is already slow for many jobs, which would otherwise pile up here."""
        if is_http(self._location):
            slow = sum(other.waits_for() == self._activity for other in _downloading.copy())
            if slow >= _MAX_SLOW_DOWNLOADS:
                raise Postponed(_SERVER_WAIT_SECONDS, self._activity)

    def abandon(self) -> None:
        """Make every further read fail."""
        self._is_abandoned = True

    @property
    def _activity(self) -> str:
        server = urlsplit(without_secrets(self._location)).netloc if "://" in self._location else ""
        return f"waiting for its audio from {server or 'the disk'}"

    @contextmanager
    def _accessing(self) -> Iterator[None]:
        self._check_wanted()
        self._busy_since[thread := threading.get_ident()] = time.monotonic()
        try:
            with input_errors(self._location):
                yield
        finally:
            del self._busy_since[thread]

    def _check_wanted(self, *_: object) -> None:
        if self._is_abandoned:
            raise Postponed

    def _check(self, location: str) -> None:
        if not is_within(location, self.roots):
            raise FleetError(
                "invalid_request",
                f"{without_secrets(location)} is outside the worker's input_roots and storage. "
                "Name it by a full path inside them, or add its folder to input_roots.",
            )

    def _local(self) -> Source:
        path = Path(os.path.realpath(named := local_path(self._location)))
        name, found = Path(named).name, path.stat()
        if not stat.S_ISREG(found.st_mode):
            raise FleetError("bad_audio", f"{name} is not a file.")
        check_audio_bytes(found.st_size, name)
        return Source(name, partial(self._guarded, lambda: path.open("rb")))

    def _remote(self) -> Source:
        name = without_secrets(self._location).rpartition("/")[2]
        check_audio_bytes(remote_size(self._location), name)
        return Source(name, partial(self._guarded, partial(open_stored, self._location)))

    def _downloaded(self, copy: IO[bytes]) -> Source:
        name = url_name(self._location)
        _downloading.add(self)
        try:
            with open_http(self._location, self._check) as response:
                copy_audio(response, name, copy.write, self._check_wanted)
        finally:
            _downloading.discard(self)
        copy.flush()
        # The temporary file has no name to reopen it by, and several threads may read it.
        read_at, size = partial(os.pread, copy.fileno()), copy.tell()
        return Source(name, lambda: io.BufferedReader(PositionedFile(read_at, lambda: size)))

    @contextmanager
    def _guarded(self, open_file: Callable[[], IO[bytes]]) -> Iterator[IO[bytes]]:
        with self._accessing():
            file = open_file()
        with file:
            yield cast(IO[bytes], _GuardedFile(file, self._accessing))


class _GuardedFile(io.RawIOBase):
    def __init__(self, file: IO[bytes], guard: Callable[[], AbstractContextManager[None]]) -> None:
        self._file, self._guard = file, guard

    def read(self, size: int = -1) -> bytes:
        with self._guard():
            return self._file.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)
