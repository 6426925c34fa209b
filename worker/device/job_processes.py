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
from speechfleet.worker.device.tracking import RunnerHandle
from speechfleet.worker.jobs.messages import Setup

if TYPE_CHECKING:
    from speechfleet.worker.jobs.channel import SharedMemory

logger = logging.getLogger(__name__)

#: With `job_processes = "auto"`, this many cores are left to the device process and the parent.
_RESERVED_CORES = 2
_MAX_AUTO_PROCESSES = 16
_RESTART_DELAY_SECONDS = 2
_ENVIRONMENT = dict.fromkeys(LIBRARY_THREADS, "1") | {
    "CUDA_VISIBLE_DEVICES": "",
    # Make glibc keep freed buffers. By default it returns them to the system, and the page faults to get them back for
    # the next part take a tenth of a job process's time.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
    "MALLOC_ARENA_MAX": "1",
}
_CU_MEMHOSTREGISTER_PORTABLE = 1


def count_job_processes(settings: Settings, device: str, cores: int) -> int:
    """How many job processes a unit gets. Under `auto` a unit on the CPU gets none, since its model needs the cores."""
    if settings.job_processes != "auto":
        return settings.job_processes
    spare = min(_MAX_AUTO_PROCESSES, cores - _RESERVED_CORES)
    return spare if device.startswith("cuda") and spare > 1 else 0


class JobProcesses:
    def __init__(
        self,
        settings: Settings,
        worker: Identity,
        receive: Callable[..., None],
        on_death: Callable[[RunnerHandle], None],
    ) -> None:
        """`receive` gets a runner and its messages. Both callbacks run on the thread that listens to that runner."""
        self._settings, self._worker, self._receive, self._on_death = settings, worker, receive, on_death
        self.runners: list[RunnerHandle] = []
        self._died_at = -math.inf
        self._memories: dict[RunnerHandle, SharedMemory] = {}
        self._pinned: dict[RunnerHandle, SharedMemory] = {}

    def start(self, count: int) -> None:
        """Start processes until `count` are running, unless one has died in the last few seconds."""
        while len(self.runners) < count and time.monotonic() > self._died_at + _RESTART_DELAY_SECONDS:
            try:
                self.runners = [*self.runners, self._start_one()]
            except OSError as error:
                logger.warning("A job process can't start: %s", error)
                self._died_at = time.monotonic()

    def pin_memory(self) -> None:
        """Page-lock the shared memory, so that the GPU reads it directly. If that fails, copies are only slower.

        Call this on the device's thread, between batches.
        """
        memories = self._memories.copy()
        if memories.keys() == self._pinned.keys():
            return
        with suppress(OSError, AttributeError):
            driver = ctypes.CDLL("libcuda.so.1")
            for runner in self._pinned.keys() - memories.keys():
                driver.cuMemHostUnregister(ctypes.c_void_p(self._pinned[runner].address))
            for runner in memories.keys() - self._pinned.keys():
                region = ctypes.c_void_p(memories[runner].address), ctypes.c_size_t(memories[runner].size)
                if status := driver.cuMemHostRegister_v2(*region, _CU_MEMHOSTREGISTER_PORTABLE):
                    logger.warning("Shared memory can't be pinned for the GPU: CUDA error %d", status)
        self._pinned = memories

    def _start_one(self) -> RunnerHandle:
        # The channel imports NumPy, which a worker that runs only functions may lack.
        from speechfleet.worker.jobs import channel

        ours, theirs = socket.socketpair()
        with ours, theirs, channel.new_memory() as file:
            descriptors = [theirs.fileno(), file.fileno()]
            started = subprocess.Popen(
                [sys.executable, "-P", "-m", "speechfleet.worker.jobs.process", *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stderr=_log_file(),
                pass_fds=descriptors,
                env=os.environ | _ENVIRONMENT,
            )
            memory = channel.SharedMemory(file.fileno())
            connection = channel.ProcessChannel(Connection(ours.detach()), memory, writes_memory=False)
        level = logging.getLogger("speechfleet").getEffectiveLevel()
        connection.send(Setup(self._settings, self._worker, os.getpid(), level))
        runner = RunnerHandle(connection.send)
        self._memories[runner] = memory
        threading.Thread(target=self._listen, args=(runner, connection, started), daemon=True).start()
        return runner

    def _listen(self, runner: RunnerHandle, connection: Any, process: "subprocess.Popen[bytes]") -> None:
        try:
            for packet in connection.packets():
                self._receive(runner, *packet)
                packet.clear()  # Otherwise the packet's arrays would hold their shared memory until the next packet.
        finally:
            process.kill()
            logger.error("Job process %d has ended with status %d", process.pid, process.wait())
            self._died_at = time.monotonic()
            del self._memories[runner]
            self._on_death(runner)


def _log_file() -> IO[str] | None:
    """The file that Celery's `--logfile` names, for job processes to log to as well. None means stderr."""
    files = (each.stream for each in logging.getLogger().handlers if isinstance(each, logging.FileHandler))
    return next(files, None)
