"""A function unit whose load and jobs only sleep. Each load adds a line to the file `loads`."""

import time
from collections.abc import Callable
from pathlib import Path


def load(device: str = "cpu", seconds: float = 1) -> Callable[[float], float]:
    with Path("loads").open("a") as file:
        file.write("load\n")
    time.sleep(seconds)

    def run(job_seconds: float) -> float:
        """Returns the time at which the job began."""
        started = time.time()
        if job_seconds:
            time.sleep(job_seconds)
        return started

    return run
