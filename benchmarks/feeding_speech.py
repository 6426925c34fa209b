"""What feeding Kokoro on a GPU costs the host, and how busy a worker keeps the device. The network is a fake.

make bench-feeding-speech [ARGS="--sentences 2000 --rounds 3 --job-processes 2"]
"""

import argparse
import statistics
import sys
import time
from functools import partial

import psutil

from harness.measuring import cpu_seconds
from harness.report import describe_cpu, print_table
from harness.speaking import LOADS, sentences, speak_each
from harness.testbed import Testbed, open_testbed
from rig.kokoro import kokoro_voices

#: The fake network's audio seconds a second.
_SPEED = 1800
_CPU_COLUMNS = ("Device process", "Job processes", "Parent", "Redis", "Client")
_COLUMNS = (*_CPU_COLUMNS, "Audio s per s", "Device busy, %", "Sentences a batch", "After the last batch, s")


def measure(testbed: Testbed, worker: psutil.Process, load: str, count: int) -> list[float]:
    """One round's figure for each of `_COLUMNS`. CPU times are in seconds for each hour of audio."""
    (device,) = worker.children()
    groups = ([device], device.children(), [worker], [testbed.redis_process], [psutil.Process()])
    log = testbed.folder / "batches"
    log.unlink()
    before, start = list(map(cpu_seconds, groups)), time.monotonic()
    audio = sum(each.duration for each in LOADS[load](testbed.fleet, sentences(count)))
    end = time.monotonic()
    costs = [(cpu_seconds(group) - spent) * 3600 / audio for group, spent in zip(groups, before, strict=True)]
    batches = [tuple(map(float, line.split())) for line in log.read_text().splitlines()]
    busy = sum(ended - began for began, ended, _ in batches) / (end - start)
    return [*costs, audio / (end - start), 100 * busy, count / len(batches), end - batches[-1][1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentences", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--job-processes", default="2")
    options = parser.parse_args()
    settings = {"units__tts_kokoro__voices_dir": str(kokoro_voices()), "job_processes": options.job_processes}
    print(f"{describe_cpu()}. CPU times are in seconds for each hour of audio.\n")
    with open_testbed(units=()) as testbed:
        command = (sys.executable, "-m", "harness.fake_kokoro", str(_SPEED))
        worker = testbed.spawn("fake", *command, device="cpu", **settings)
        testbed.warm(worker, partial(speak_each, testbed.fleet, sentences(64)))
        rows = []
        for load in LOADS:
            one_round = partial(measure, testbed, psutil.Process(worker.pid), load, options.sentences)
            rounds = [one_round() for _ in range(options.rounds)]
            rows.append([load, *(f"{statistics.median(each):.2f}" for each in zip(*rounds, strict=True))])
        print_table(("As WAV", *_COLUMNS), rows)


if __name__ == "__main__":
    main()
