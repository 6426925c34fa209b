"""Wall time, CPU time and memory of the code under measurement."""

import re
import subprocess
import time
from collections.abc import Callable, Sequence

import psutil


def until(condition: Callable[[], object], seconds: float = 300) -> None:
    """Wait for the condition. The poll is short, since some benchmarks time the wait."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.01)


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    return sum(times.user + times.system for times in (each.cpu_times() for each in processes))


def worker_processes(worker: subprocess.Popen[bytes]) -> list[psutil.Process]:
    """The worker's parent, followed by its device process and its job processes."""
    parent = psutil.Process(worker.pid)
    return [parent, *parent.children(recursive=True)]


def mebibytes_at_peak(status: str) -> float:
    """A process's peak resident memory, from the text of its /proc/PID/status."""
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024
