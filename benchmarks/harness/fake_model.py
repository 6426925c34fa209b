"""A model whose load and jobs only take time. It notes each load in the file `loads`."""

import time
from collections.abc import Callable
from pathlib import Path


def load(device: str = "cpu", seconds: float = 1) -> Callable[[float], float]:
    with Path("loads").open("a") as file:
        file.write("load\n")
    time.sleep(seconds)

    def run(job_seconds: float) -> float:
        started = time.time()
        if job_seconds:
            time.sleep(job_seconds)
        return started

    return run
