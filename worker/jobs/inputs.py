"""Opening a job's audio, which must lie in the fleet's storage or under one of the `input_roots`."""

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
from speechfleet.contract.urls import without_secrets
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
from speechfleet.worker.audio.source import PositionedFile, Source
from speechfleet.worker.jobs.postponed import Postponed

#: An input counts as slow once a single open or read has taken this long.
_SLOW_SECONDS = 0.25
#: With this many slow downloads from one server, a process puts that server's further jobs back in the queue.
_MAX_SLOW_DOWNLOADS = 16
_SLOW_SERVER_DELAY_SECONDS = 5

_downloading: set["AudioInput"] = set()


class AudioInput:
    """A job's audio file or URL. Any error in opening or reading it becomes `input_missing`."""

    def __init__(self, location: str, roots: Sequence[str]) -> None:
        """`roots` are the folders and URL prefixes that `location` must lie in."""
        self._location, self.roots = location, roots
        #: When each open or read in progress began, by the id of its thread.
        self._busy_since: dict[int, float] = {}
        self._is_abandoned = False

    @contextmanager
    def open(self) -> Iterator[Source]:
        with ExitStack() as stack:
            with self._accessing():
                self._check(self._location)
                if is_http(self._location):
                    source = self._download(stack.enter_context(tempfile.TemporaryFile()))
                elif self._location.startswith(("/", "file://")):
                    source = self._local_source()
                else:
                    source = self._remote_source()
            yield source

    def waits_for(self) -> str:
        """The job's `activity` while an open or a read is slow, and otherwise an empty string."""
        since = min(self._busy_since.copy().values(), default=None)
        is_slow = since is not None and time.monotonic() > since + _SLOW_SECONDS
        return self._activity if is_slow else ""

    def check_server(self) -> None:
        """Raise `Postponed` if the input's server is already slow for many jobs, which would pile up here."""
        if is_http(self._location):
            slow = sum(other.waits_for() == self._activity for other in _downloading.copy())
            if slow >= _MAX_SLOW_DOWNLOADS:
                raise Postponed(_SLOW_SERVER_DELAY_SECONDS, self._activity)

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
        thread = threading.get_ident()
        self._busy_since[thread] = time.monotonic()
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

    def _local_source(self) -> Source:
        given = Path(local_path(self._location))
        path = Path(os.path.realpath(local_path(self._location)))
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise FleetError("bad_audio", f"{given.name} is not a file.")
        check_audio_bytes(status.st_size, given.name)
        return Source(given.name, partial(self._guarded, lambda: path.open("rb")))

    def _remote_source(self) -> Source:
        name = without_secrets(self._location).rpartition("/")[2]
        check_audio_bytes(remote_size(self._location), name)
        return Source(name, partial(self._guarded, partial(open_stored, self._location)))

    def _download(self, copy: IO[bytes]) -> Source:
        name = url_name(self._location)
        _downloading.add(self)
        try:
            with open_http(self._location, self._check) as response:
                copy_audio(response, name, copy.write, self._check_wanted)
        finally:
            _downloading.discard(self)
        copy.flush()
        # The temporary file has no name to reopen it by, so threads share its descriptor through `pread`.
        read_at = partial(os.pread, copy.fileno())
        size = copy.tell()
        return Source(name, lambda: io.BufferedReader(PositionedFile(read_at, lambda: size)))

    @contextmanager
    def _guarded(self, open_file: Callable[[], IO[bytes]]) -> Iterator[IO[bytes]]:
        with self._accessing():
            file = open_file()
        with file:
            yield cast(IO[bytes], _GuardedFile(file, self._accessing))


class _GuardedFile(io.RawIOBase):
    """A file whose every read runs inside `guard`, which times the read and translates its errors."""

    def __init__(self, file: IO[bytes], guard: Callable[[], AbstractContextManager[None]]) -> None:
        self._file, self._guard = file, guard

    def read(self, size: int = -1) -> bytes:
        with self._guard():
            return self._file.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)
