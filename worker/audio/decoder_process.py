"""A process that decodes blocks for a worker's child. PyAV needs the GIL for every frame, so threads don't scale.

It opens no file. It asks the child for the bytes, so that every input is read in one place and under one set of rules.
"""

import gc
import io
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

from speechfleet.worker.audio.blocks import Block, Cursor
from speechfleet.worker.audio.source import PositionedFile, Source

_READ_BYTES = 2**19
#: It ends after this long with nothing to do, and gives its memory back.
_IDLE_SECONDS = 120
#: Left alone, glibc returns each run's buffers to the system, and a tenth of the time goes to getting them again.
_VARIABLES = {
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**24),
    "MALLOC_TRIM_THRESHOLD_": str(2**25),
}


@dataclass(frozen=True)
class Wanted:
    """The child's request for a block."""

    cursor: int
    name: str
    track: int | None
    channels: int | None
    block: int
    #: The cursors that it has no more use for.
    closed: list[int]


@dataclass(frozen=True)
class Bytes:
    """The process's request for bytes of the file. With no `start`, it asks for the file's size."""

    start: int | None
    count: int


class _Channel:
    def __init__(self, end: socket.socket) -> None:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * _READ_BYTES)
        self.end, self._incoming = end, end.makefile("rb")

    def send(self, message: object) -> None:
        self.end.sendall(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self) -> Any:
        return pickle.load(self._incoming)

    def close(self) -> None:
        self._incoming.close()
        self.end.close()


class ProcessLost(ConnectionError):
    """The decoder process was killed or crashed. It is a ConnectionError, so the part is tried again."""


class DecoderProcess:
    """The child's end, for one thread at a time. The process starts when it is needed, also after its end."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], _Channel] | None = None

    @property
    def is_running(self) -> bool:
        return self._running is not None and self._running[0].poll() is None

    def read(self, wanted: Wanted, supply: Callable[[Bytes], bytes | int]) -> Block | None:
        """As `Cursor.read`. What `supply` raises is raised here."""
        if not self.is_running:
            self.close()
        fault: Exception | None = None
        reply = self._exchange(wanted)
        while isinstance(reply, Bytes):
            try:
                answer = supply(reply)
            except Exception as error:
                answer, fault = None, fault or error
            reply = self._exchange(answer)
        if fault or isinstance(reply, Exception):
            raise fault or reply
        block: Block | None = reply
        return block

    def close(self) -> None:
        if self._running:
            (process, channel), self._running = self._running, None
            channel.close()
            process.kill()
            process.wait()

    def _exchange(self, message: object) -> Any:
        _, channel = self._running = self._running or _start()
        try:
            channel.send(message)
            return channel.receive()
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self.close()
            raise ProcessLost from error


def _start() -> tuple["subprocess.Popen[bytes]", _Channel]:
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        process = subprocess.Popen(command, stdin=theirs.fileno(), env=os.environ | _VARIABLES)
    return process, _Channel(ours)


def _open_remote(channel: _Channel) -> IO[bytes]:
    def ask(count: int = 0, start: int | None = None) -> Any:
        channel.send(Bytes(start, count))
        if (answer := channel.receive()) is None:
            raise OSError("the child can't read the file")
        return answer

    return io.BufferedReader(PositionedFile(ask, ask), _READ_BYTES)


def serve() -> None:
    # A signal to the whole group asks the worker to finish its part, for which it needs this process.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    channel, cursors = _Channel(socket.socket(fileno=sys.stdin.fileno())), dict[int, Cursor]()
    gc.freeze()
    with suppress(EOFError, ConnectionError):
        while select.select([channel.end], [], [], _IDLE_SECONDS)[0]:
            wanted: Wanted = channel.receive()
            for each in cursors.keys() & wanted.closed:
                cursors.pop(each).close()
            source = Source(wanted.name, lambda: _open_remote(channel), track=wanted.track)
            cursor = cursors.setdefault(wanted.cursor, Cursor(source, wanted.channels))
            try:
                reply: Block | Exception | None = cursor.read(wanted.block)
            except Exception as error:
                reply = error
            channel.send(reply)
            # A resampler is in a cycle of references, and holds megabytes.
            gc.collect()
    # The cursors' files can't be read any more, so there is nothing to close.
    os._exit(0)
