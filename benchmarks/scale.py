"""How the fleet handles long recordings, deep queues and a killed worker. For Linux.

make bench-scale SPEECH=/path/to/speech [ARGS="spreading backlog"]
"""

import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from harness.corpus import Clip, error_rate, joined, pcm_of, read_set, repeated
from harness.measuring import mebibytes_at_peak, timed, until
from harness.testbed import Testbed, kill, open_testbed
from speechfleet.scheduler.sweep import sweep
from speechfleet.store import keys
from speechfleet.store.jobs import recovery

ROUNDS = 3
#: Runs the speechfleet command, and prints its /proc status at exit, for its peak memory.
CLIENT_PROGRAM = """
import atexit, sys
from speechfleet.cli.main import main
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
main()
"""


def print_row(measure: str, first: str, second: str, ratio: float) -> None:
    print(f"| {measure} | {first} | {second} | {ratio:.2f} |", flush=True)


def chapters(testbed: Testbed) -> Clip:
    return joined(read_set(Path(sys.argv[1]) / "chapters"), testbed.folder / "chapters.wav")


def memory() -> None:
    def peaks(seconds: int) -> tuple[float, float]:
        testbed.fleet.evict()
        repeated(pcm, seconds, testbed.folder / "long.wav")
        arguments = ["transcribe", "long.wav", "--language", "en", "--format", "json"]
        command = [sys.executable, "-c", CLIENT_PROGRAM, *arguments]
        client = subprocess.run(command, cwd=testbed.folder, capture_output=True, text=True, check=True)
        return testbed.peak_mebibytes(worker), mebibytes_at_peak(client.stderr)

    with open_testbed() as testbed:
        # Any growth shows most beside the smallest model.
        worker = testbed.worker(units__asr__model="openai/whisper-tiny")
        pcm = pcm_of(chapters(testbed))
        testbed.fleet.transcribe(read_set(Path(sys.argv[1]) / "clips")[0].path).result()
        short, long = peaks(600), peaks(36_000)
    for name, one, other in zip(("a worker", "the client"), short, long, strict=True):
        print_row(
            f"Peak memory of {name}: 10 minutes, 10 hours", f"{one:.0f} MiB", f"{other:.0f} MiB", other / one
        )


def spreading() -> None:
    def run() -> tuple[float, float]:
        start = time.perf_counter()
        text = testbed.fleet.transcribe(clip.path, language="en").result().text
        return time.perf_counter() - start, error_rate([clip], [text])

    def warm_worker(core: int) -> None:
        """Start a warm worker that is pinned to one core. A lone worker would otherwise use the second core too."""
        kept = {"units__asr__min_warm": "2", "residency__coload": "true"}
        os.sched_setaffinity(0, [cores[core]])
        testbed.worker(units__asr__model="openai/whisper-base", **kept)
        os.sched_setaffinity(0, cores)
        while not all(each.resident for each in testbed.fleet.status().workers):
            sweep(testbed.fleet._transport.app, testbed.redis)
            time.sleep(1)

    cores = sorted(os.sched_getaffinity(0))
    rounds = []
    for _ in range(ROUNDS):
        with open_testbed() as testbed:
            clip = chapters(testbed)
            warm_worker(0)
            alone = run()
            warm_worker(1)
            rounds.append((alone, run()))
    one, two = sorted(rounds, key=lambda each: each[0][0] / each[1][0])[ROUNDS // 2]
    shown = (f"{seconds:.1f} s, {errors:.2f}% errors" for seconds, errors in (one, two))
    print_row(f"{clip.seconds / 60:.0f} minutes: one one-thread worker, two", *shown, one[0] / two[0])


def backlog() -> None:
    def median_ms(work: Callable[[], object]) -> float:
        return 1000 * statistics.median(timed(work) for _ in range(40))

    def recover(testbed: Testbed) -> None:
        testbed.redis.delete(keys.LOSS_SEARCH)
        recovery.find_lost_messages(testbed.redis)
        recovery.reap(testbed.redis)

    def fetch(testbed: Testbed, ids: list[str]) -> float:
        """A worker's milliseconds for a job, over the first 300. The jobs that it took are removed from `ids`."""
        taken = [ids.pop(0) for _ in range(300)]
        worker = testbed.worker()
        first, last = testbed.started(taken[0]), testbed.started(taken[-1])
        worker.terminate()
        worker.wait()
        del ids[: len(ids) - testbed.fleet.status().queues["a"]]
        return 1000 * (last - first) / 299

    def measure(testbed: Testbed, ids: list[str], size: int) -> dict[str, float]:
        ids += (testbed.fleet.call("a", 0).id for _ in range(size - len(ids)))
        return {
            "Submit": median_ms(lambda: ids.append(testbed.fleet.call("a", 0).id)),
            "Sweep and recovery": median_ms(
                lambda: (sweep(testbed.fleet._transport.app, testbed.redis), recover(testbed))
            ),
            "`status`": median_ms(testbed.fleet.status),
            "`jobs list`, 100 jobs": median_ms(testbed.fleet.jobs),
            "Fetch and run a no-op job": fetch(testbed, ids),
        }

    with open_testbed() as small, open_testbed() as large:
        few: list[str] = []
        many: list[str] = []
        rounds = [(measure(small, few, 1000), measure(large, many, 100_000)) for _ in range(2 * ROUNDS + 1)]
    for name in rounds[0][0]:
        shown = (f"{statistics.median(each[side][name] for each in rounds):.2f} ms" for side in (0, 1))
        print_row(
            f"{name}: 1,000 queued, 100,000",
            *shown,
            statistics.median(two[name] / one[name] for one, two in rounds),
        )


def takeover() -> None:
    rng = random.Random(0)
    times = []
    for _ in range(2 * ROUNDS):
        with open_testbed() as testbed:
            first = testbed.worker()
            job = testbed.fleet.call("a", 600)
            until(testbed.loads)
            testbed.worker()
            until(lambda: len(testbed.fleet.status().workers) == 2)
            time.sleep(2 + 2 * rng.random())
            kill(first)
            start = time.perf_counter()
            until(lambda: job.info().tries == 2)  # noqa: B023
            times.append(time.perf_counter() - start)
    print(
        f"\nAfter kill -9, with no beat, another worker took the job in {min(times):.1f} to {max(times):.1f} s."
    )


if __name__ == "__main__":
    for name in [name for name in os.environ if name.startswith("SPEECHFLEET_")]:
        del os.environ[name]
    print("| Measure | First | Second | Ratio |\n|---|---|---|---|")
    for each in (memory, spreading, backlog, takeover):
        if each.__name__ in sys.argv or len(sys.argv) == 2:
            each()
