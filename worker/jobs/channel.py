"""The connection between a job process and the device process: a socket, and shared memory for the arrays.

The shared memory is an unnamed file, so it needs no room in /dev/shm and is freed when both processes have exited.
"""

import bisect
import ctypes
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
from itertools import chain
from multiprocessing.connection import Connection
from typing import IO, Any

import numpy as np

#: Room for about 17 minutes of audio. An array that doesn't fit goes through the socket instead.
_MEMORY_BYTES = 64 * 2**20
#: An array below this size is pickled into its packet.
_MIN_SHARED_BYTES = 2**14
_ALIGNMENT_BYTES = 64
#: How long a busy sender waits to fill a packet, since each packet costs the receiver as much as several messages.
_LINGER_SECONDS = 0.06
_MFD_CLOEXEC = 1


def new_memory() -> IO[bytes]:
    """A file for `SharedMemory`. macOS has no memfd, and gets a deleted temporary file."""
    if sys.platform == "linux":
        file = os.fdopen(_memfd_create(b"speechfleet-pieces"), "r+b")
    else:
        file = tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(_MEMORY_BYTES)
    return file


def _memfd_create(name: bytes) -> int:
    """Call the C library directly, since conda's builds of Python have no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name, _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class SharedMemory:
    """Memory that one process writes arrays into, and another reads in place.

    Each array's region starts with an in-use flag. The writer sets the flag, and the reader clears it once the array
    has been garbage collected.
    """

    def __init__(self, descriptor: int) -> None:
        self._mapping = mmap.mmap(descriptor, 0)
        self.size = len(self._mapping)
        self._bytes = np.frombuffer(self._mapping, np.uint8)
        #: The start and end of each region that the writer has filled, in order of address.
        self._regions: list[tuple[int, int]] = []

    @property
    def address(self) -> int:
        return int(self._bytes.ctypes.data)

    def write(self, data: memoryview) -> int | None:
        """Copy `data` into the first gap that fits. Returns the region's start, or None if there is no room."""
        size = _ALIGNMENT_BYTES * (2 + len(data) // _ALIGNMENT_BYTES)
        self._regions = [(start, end) for start, end in self._regions if self._mapping[start]]
        gap_starts = [0, *(end for _, end in self._regions)]
        gap_ends = [*(start for start, _ in self._regions), self.size]
        for start, end in zip(gap_starts, gap_ends, strict=True):
            if end - start >= size:
                bisect.insort(self._regions, (start, start + size))
                self._mapping[start] = 1
                self._bytes[start + _ALIGNMENT_BYTES :][: len(data)] = np.frombuffer(data, np.uint8)
                return start
        return None

    def read(self, start: int, size: int) -> memoryview:
        # Build the array on the mapping, so that every view keeps it alive. Views of a slice of `_bytes` would refer to
        # `_bytes` itself, so the slice's finalizer could free the region while they still use it.
        array = np.frombuffer(self._mapping, np.uint8, size, start + _ALIGNMENT_BYTES)
        weakref.finalize(array, self._mapping.__setitem__, start, 0).atexit = False
        return array.data


class ProcessChannel:
    """One end of the connection. Sending never blocks: a thread writes all the waiting messages as one packet."""

    def __init__(self, connection: Connection, memory: SharedMemory, *, writes_memory: bool) -> None:
        self._connection, self._memory, self._writes_memory = connection, memory, writes_memory
        #: Clear while the sender is busy and more messages are likely. A packet then waits up to `_LINGER_SECONDS`.
        self.is_quiet = threading.Event()
        self.is_quiet.set()
        self._outbox = queue.SimpleQueue[tuple[Any, ...] | None]()
        threading.Thread(target=self._write_packets, daemon=True).start()

    def send(self, *messages: Any) -> None:
        self._outbox.put(messages)

    def packets(self) -> Iterator[list[Any]]:
        """Yield each arriving packet's messages, until the other process has exited."""
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    yield self._read_packet()
        finally:
            self._outbox.put(None)

    def _read_packet(self) -> list[Any]:
        regions, pickled = pickle.loads(self._connection.recv_bytes())
        buffers = [self._read_array(*each) for each in regions]
        messages: list[Any] = pickle.loads(pickled, buffers=buffers)
        return messages

    def _read_array(self, start: int | None, size: int) -> memoryview:
        """An array's bytes, from shared memory, or from the socket if they have no `start` there."""
        if start is not None:
            return self._memory.read(start, size)
        data = memoryview(bytearray(size))
        self._connection.recv_bytes_into(data)
        return data

    def _write_packets(self) -> None:
        with self._connection, suppress(ConnectionError):
            while self._write_packet():
                pass

    def _write_packet(self) -> bool:
        """Send the waiting messages as one packet. Returns False once the channel is closed."""
        waiting = [self._outbox.get()]
        self.is_quiet.wait(_LINGER_SECONDS)
        while not self._outbox.empty():
            waiting.append(self._outbox.get())
        regions: list[tuple[int | None, int]] = []
        # Large arrays outside shared memory follow the packet. Pickling them would copy them twice, with the GIL held.
        following: list[memoryview] = []

        def stays_in_packet(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            if len(data) < _MIN_SHARED_BYTES:
                return True
            start = self._memory.write(data) if self._writes_memory else None
            regions.append((start, len(data)))
            if start is None:
                following.append(data)
            return False

        messages = list(chain.from_iterable(filter(None, waiting)))
        pickled = pickle.dumps(messages, 5, buffer_callback=stays_in_packet)
        self._connection.send_bytes(pickle.dumps((regions, pickled), 5))
        for data in following:
            self._connection.send_bytes(data)
        return None not in waiting
