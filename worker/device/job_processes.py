"""Starting a worker's job processes, and noticing when one has died."""

import ctypes
import logging
import math
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import IO, TYPE_CHECKING, Any

from speechfleet.contract.settings import Settings
from speechfleet.host.cpus import LIBRARY_THREADS
from speechfleet.store.fleet.presence import Identity
from speechfleet.worker.device.tracking import Runner
from speechfleet.worker.jobs.messages import Setup

if TYPE_CHECKING:
    from speechfleet.worker.jobs.channel import SharedMemory

logger = logging.getLogger(__name__)

#: Under `auto`: the cores that are left to the device process and the parent, and the most processes.
_KEPT_CORES, _MAX_PROCESSES = 2, 16
_RESTART_SECONDS = 2
_VARIABLES = dict.fromkeys(LIBRARY_THREADS, "1") | {
    "CUDA_VISIBLE_DEVICES": "",
    # Left alone, glibc returns each part's buffers to the system, and a tenth of the time goes to getting them again.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
    "MALLOC_ARENA_MAX": "1",
}
_CU_MEMHOSTREGISTER_PORTABLE = 1


def count_job_processes(settings: Settings, device: str, cores: int) -> int:
    """Under `auto`, a unit on the CPU gets none, since its model needs the cores."""
    if settings.job_processes != "auto":
        return settings.job_processes
    spare = min(_MAX_PROCESSES, cores - _KEPT_CORES)
    return spare if device.startswith("cuda") and spare > 1 else 0


class JobProcesses:
    def __init__(
        self,
        settings: Settings,
        worker: Identity,
        receive: Callable[..., None],
        note_death: Callable[[Runner], None],
    ) -> None:
        """`receive` is called with a runner and its messages. Both are called on a thread of that runner's."""
        self._settings, self._worker, self._receive, self._note_death = settings, worker, receive, note_death
        self.runners: list[Runner] = []
        self._died_at = -math.inf
        self._memories: dict[Runner, SharedMemory] = {}
        self._pinned: dict[Runner, SharedMemory] = {}

    def start(self, count: int) -> None:
        """Have this many running."""
        while len(self.runners) < count and time.monotonic() > self._died_at + _RESTART_SECONDS:
            try:
                self.runners = [*self.runners, self._start_one()]
            except OSError as error:
                logger.warning("A job process can't start: %s", error)
                self._died_at = time.monotonic()

    def pin_memory(self) -> None:
        """Let the GPU read the shared memory directly. Call it on the device's thread, between batches.

        Without it, copies are only slower.
        """
        if (memories := self._memories.copy()).keys() == self._pinned.keys():
            return
        with suppress(OSError, AttributeError):
            driver = ctypes.CDLL("libcuda.so.1")
            for runner in self._pinned.keys() - memories.keys():
                driver.cuMemHostUnregister(ctypes.c_void_p(self._pinned[runner].address))
            for memory in (memories[runner] for runner in memories.keys() - self._pinned.keys()):
                region = ctypes.c_void_p(memory.address), ctypes.c_size_t(memory.size)
                if status := driver.cuMemHostRegister_v2(*region, _CU_MEMHOSTREGISTER_PORTABLE):
                    logger.warning("Shared memory can't be pinned for the GPU: CUDA error %d", status)
        self._pinned = memories

    def _start_one(self) -> Runner:
        from speechfleet.worker.jobs import channel

        ours, theirs = socket.socketpair()
        with ours, theirs, channel.new_memory() as file:
            descriptors = [theirs.fileno(), file.fileno()]
            started = subprocess.Popen(
                [sys.executable, "-P", "-m", "speechfleet.worker.jobs.process", *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stderr=_log_file(),
                pass_fds=descriptors,
                env=os.environ | _VARIABLES,
            )
            memory = channel.SharedMemory(file.fileno())
            connection = channel.Channel(Connection(ours.detach()), memory, writes_memory=False)
        level = logging.getLogger("speechfleet").getEffectiveLevel()
        connection.send(Setup(self._settings, self._worker, os.getpid(), level))
        self._memories[runner := Runner(connection.send)] = memory
        threading.Thread(target=self._listen, args=(runner, connection, started), daemon=True).start()
        return runner

    def _listen(self, runner: Runner, connection: Any, process: "subprocess.Popen[bytes]") -> None:
        try:
            for packet in connection.packets():
                self._receive(runner, *packet)
                packet.clear()  # Its arrays would keep their shared memory until the next came.
        finally:
            process.kill()
            logger.error("Job process %d has ended with status %d", process.pid, process.wait())
            self._died_at = time.monotonic()
            del self._memories[runner]
            self._note_death(runner)


def _log_file() -> IO[str] | None:
    """Where this process logs, which is a file under Celery's `--logfile`."""
    files = (each.stream for each in logging.getLogger().handlers if isinstance(each, logging.FileHandler))
    return next(files, None)
