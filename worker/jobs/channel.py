"""The connection between a job process and the device process: a socket, and shared memory for the arrays.

The memory has no name, so it needs no room in /dev/shm, and goes with the last process that has it.
"""

import bisect
import mmap
import os
import pickle
import queue
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import IO, Any

import numpy as np

#: About 17 minutes of audio. What doesn't fit goes through the socket.
_MEMORY_BYTES = 64 * 2**20
#: Smaller arrays go through the socket too.
_MIN_SHARED_BYTES = 2**14
_ALIGNMENT = 64
#: A packet costs the device process as much as several messages do.
_LINGER_SECONDS = 0.06


def new_memory() -> IO[bytes]:
    """A file for `SharedMemory`. macOS has no memfd, and gets a deleted temporary file."""
    is_linux = sys.platform == "linux"
    file = os.fdopen(os.memfd_create("speechfleet-pieces"), "r+b") if is_linux else tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(_MEMORY_BYTES)
    return file


class SharedMemory:
    """One process writes arrays into it, and the other reads them in place.

    Each array follows a flag. The writer sets it, and the reader clears it once the array is garbage.
    """

    def __init__(self, descriptor: int) -> None:
        self._mapping = mmap.mmap(descriptor, 0)
        self.size = len(self._mapping)
        self._bytes = np.frombuffer(self._mapping, np.uint8)
        #: The start and end of each block that the writer has filled, in order.
        self._blocks: list[tuple[int, int]] = []

    @property
    def address(self) -> int:
        return int(self._bytes.ctypes.data)

    def write(self, data: memoryview) -> int | None:
        """Returns the block's start, or None if there is no room."""
        size = _ALIGNMENT * (2 + len(data) // _ALIGNMENT)
        self._blocks = [block for block in self._blocks if self._mapping[block[0]]]
        starts, ends = [start for start, _ in self._blocks], [end for _, end in self._blocks]
        gaps = zip([0, *ends], [*starts, self.size], strict=True)
        if (start := next((first for first, last in gaps if last - first >= size), None)) is not None:
            bisect.insort(self._blocks, (start, start + size))
            self._mapping[start] = 1
            self._bytes[start + _ALIGNMENT :][: len(data)] = np.frombuffer(data, np.uint8)
        return start

    def read(self, start: int, size: int) -> memoryview:
        # From the mapping, since a slice of a larger array would pass its own views on to that array.
        block = np.frombuffer(self._mapping, np.uint8, size, start + _ALIGNMENT)
        weakref.finalize(block, self._mapping.__setitem__, start, 0).atexit = False
        return block.data


class Channel:
    """Sending never blocks. A thread writes all the messages that wait as one packet."""

    def __init__(self, connection: Connection, memory: SharedMemory, *, writes_memory: bool) -> None:
        self._connection, self._memory, self._writes_memory = connection, memory, writes_memory
        #: While this is clear, more messages are on their way, and a packet waits for them a little.
        self.is_quiet = threading.Event()
        self.is_quiet.set()
        self._outbox = queue.SimpleQueue[tuple[Any, ...] | None]()
        threading.Thread(target=self._write_packets, daemon=True).start()

    def send(self, *messages: Any) -> None:
        self._outbox.put(messages)

    def packets(self) -> Iterator[list[Any]]:
        """The messages that arrive, until the other process has gone."""
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    yield self._read_packet()
        finally:
            self._outbox.put(None)

    def _read_packet(self) -> list[Any]:
        blocks, pickled = pickle.loads(self._connection.recv_bytes())
        messages: list[Any] = pickle.loads(pickled, buffers=[self._memory.read(*block) for block in blocks])
        return messages

    def _write_packets(self) -> None:
        with self._connection, suppress(ConnectionError):
            while self._write_packet():
                pass

    def _write_packet(self) -> bool:
        """False once the channel is closed."""
        waiting = [self._outbox.get()]
        self.is_quiet.wait(_LINGER_SECONDS)
        while not self._outbox.empty():
            waiting.append(self._outbox.get())
        blocks: list[tuple[int, int]] = []

        def stays_in_packet(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            start = (
                self._memory.write(data) if self._writes_memory and len(data) >= _MIN_SHARED_BYTES else None
            )
            if start is not None:
                blocks.append((start, len(data)))
            return start is None

        messages = [message for each in waiting for message in each or ()]
        pickled = pickle.dumps(messages, 5, buffer_callback=stays_in_packet)
        self._connection.send_bytes(pickle.dumps((blocks, pickled), 5))
        return None not in waiting
