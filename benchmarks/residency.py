"""The memory that eviction frees, the growth over repeated loads, and the cost of borrowing a warm Whisper.

make bench-residency
"""

import logging
import os
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from sys import argv

import psutil

from speechfleet.client import Fleet
from speechfleet.contract.kinds import WhisperSettings
from speechfleet.worker.models.base import LoadContext
from speechfleet.worker.models.loading import load_unit
from speechfleet.worker.residency import HostProbe, ResidencyManager, UnitSpec

MIB = 2**20
CYCLES = 50
MODEL = "openai/whisper-base"


def worker_bytes() -> int:
    """The resident memory of the worker's parent and child, once it has stopped changing."""

    def now() -> int:
        sizes = []
        for each in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if "worker" in each.cmdline():
                    sizes.append(each.memory_info().rss)
        return sum(sizes) if len(sizes) == 2 else 0

    while True:
        before = now()
        time.sleep(0.7)
        if before and abs(now() - before) < MIB / 4:
            return before


def growth(cycle: Callable[[], object]) -> float:
    """The MiB that the worker grows by over many cycles, after two of warm-up."""
    for _ in range(2):
        cycle()
    before = worker_bytes()
    for _ in range(CYCLES):
        cycle()
    return (worker_bytes() - before) / MIB


def in_the_fleet(sample: Path) -> None:
    with Fleet() as fleet:
        empty = worker_bytes()
        fleet.transcribe(sample).result()
        took = worker_bytes() - empty
        while fleet.status().workers[0].resident:
            time.sleep(0.1)
        back = 1 - (worker_bytes() - empty) / took
        print(
            f"| Back after idle eviction, of the {took / MIB:.0f} MiB that a load and a job took | {back:.1%} |"
        )
        replaced = growth(lambda: (fleet.transcribe(sample).result(), fleet.evict()))
        print(f"| Growth over {CYCLES} cycles of load, job and `evict` | {replaced:.1f} MiB |")
        swapped = growth(
            lambda: [fleet.transcribe(sample, unit=unit).result() for unit in ("asr", "asr-fast")]
        )
        print(f"| Growth over {CYCLES} cycles of two swaps, in one child | {swapped:.1f} MiB |")


def warm_borrow(cache: Path) -> None:
    settings = WhisperSettings(kind="whisper", model=MODEL)
    context = LoadContext("cpu", "onnxruntime", 1, cache, lambda *_: None)
    manager = ResidencyManager({"asr": UnitSpec(lambda: load_unit(settings, context))}, HostProbe())

    def borrow() -> None:
        with manager.use("asr"):
            pass

    borrow()
    microseconds = statistics.median(timeit.repeat(borrow, number=10_000, repeat=9)) * 100
    print(f"| A warm borrow | {microseconds:.1f} µs |")
    manager.close()


def main(sample: Path) -> None:
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as scratch:
        variables = {"DATA_DIR": scratch, "DEVICE": "cpu", "UNITS__ASR__MODEL": MODEL}
        variables |= {
            "RESIDENCY__COLOAD": "false",
            "RESIDENCY__SWEEP_SECONDS": "1",
            "UNITS__ASR__IDLE_SECONDS": "4",
        }
        os.environ |= {f"SPEECHFLEET_{name}": value for name, value in variables.items()}
        print("| Measure | Result |\n|---|---|")
        warm_borrow(Path(scratch) / "models")
        in_the_fleet(sample)


if __name__ == "__main__":
    main(Path(argv[1]))
