"""Times one worker with Kokoro, from texts to WAV files. `make gpu-check` runs this."""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gpu.compiled import FUNCTIONS, print_fast_paths, run_until_adopted
from gpu.fleet import busy_shares, open_gpu_testbed
from harness.measuring import worker_processes
from harness.speaking import LOADS, sentences, speak_each
from harness.testbed import Testbed
from rig.kokoro import kokoro_voices

_TARGET = "1,400"


class Sizes(NamedTuple):
    warm_up: int
    #: The sentences in each round of each load.
    sentences: int
    rounds: int


#: 1,600 sentences are 100 minutes of audio, so that a round takes about 4 s at the target.
_SIZES = Sizes(warm_up=300, sentences=1600, rounds=2)
_REHEARSAL = Sizes(warm_up=2, sentences=2, rounds=1)
#: A load that has taken this long gets no further round, so that a slow worker is still reported in time.
_MAX_LOAD_SECONDS = 7


def print_load(testbed: Testbed, load: str, sizes: Sizes, device: str) -> None:
    """Print and flush a row, so that the report has it even if the step times out later."""
    rates, times = [], []
    with busy_shares(device) as shares:
        while len(times) < sizes.rounds and sum(times) < _MAX_LOAD_SECONDS:
            start = time.perf_counter()
            audio = sum(each.duration for each in LOADS[load](testbed.fleet, sentences(sizes.sentences)))
            times.append(time.perf_counter() - start)
            rates.append(audio / times[-1])
    busy = f"{statistics.fmean(shares):.0f}%" if shares else ""
    rounds = ", ".join(f"{each:,.0f}" for each in rates)
    print(f"| {load}, {audio:,.0f} s of audio | {rounds} | {_TARGET} | {busy} |", flush=True)


def print_measures(testbed: Testbed, device: str) -> None:
    sizes = _REHEARSAL if device == "cpu" else _SIZES
    settings = {"units__tts_kokoro__voices_dir": str(kokoro_voices())}
    worker = testbed.worker(device=device, job_processes="auto", **settings)
    backlog = partial(speak_each, testbed.fleet, sentences(sizes.warm_up))
    testbed.warm(worker, backlog)
    run_until_adopted(testbed, device, FUNCTIONS["kokoro"], backlog)
    print(f"Kokoro as WAV, through one worker with {len(worker_processes(worker)) - 2} job processes:\n")
    print(f"| Load | Audio s per s, by round | Target | GPU busy |\n{'|---' * 4}|")
    for load in LOADS:
        print_load(testbed, load, sizes, device)
    print_fast_paths(testbed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--speech", type=Path, help="unused: every step takes it")
    with open_gpu_testbed() as testbed:
        print_measures(testbed, parser.parse_args().device)


if __name__ == "__main__":
    main()
