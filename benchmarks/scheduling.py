"""The fleet against a plain Celery worker with an LRU model cache, in one run.

A model takes 1 s to load, and a worker has room for one.

make bench-scheduling [ARGS="no_ops latency"]
"""

import random
import statistics
import sys
import time

from harness.no_ops import PREFETCHES, no_op_rate
from harness.testbed import UNITS, Testbed, open_testbed

ROUNDS = 5


def print_row(work: str, ours: str, theirs: str, ratio: float | None = None) -> None:
    print(f"| {work} | {ours} | {theirs} | {'' if ratio is None else f'{ratio:.2f}'} |", flush=True)


def interleaved() -> None:
    def run(*, plain: bool, prefetch: int = 4) -> tuple[float, int]:
        with open_testbed() as testbed:
            testbed.worker(plain=plain, prefetch=prefetch)
            start = time.perf_counter()
            for job in [testbed.send(UNITS[number % 3], 0.02, awaited=False) for number in range(60)]:
                testbed.started(job.id)
            return time.perf_counter() - start, testbed.loads()

    ours = run(plain=False)
    theirs = min(run(plain=True, prefetch=each) for each in PREFETCHES)
    shown = (f"{loads} loads, {seconds:.1f} s" for seconds, loads in (ours, theirs))
    print_row("60 interleaved jobs of 20 ms, 3 units", *shown, theirs[0] / ours[0])


def two_workers() -> None:
    def run(*, plain: bool) -> str:
        with open_testbed() as testbed:
            for _ in range(2):
                testbed.worker(plain=plain)
            for unit in random.Random(0).choices(UNITS[:2], k=40):
                testbed.started(testbed.send(unit, 0.02, awaited=False).id)
            return f"{testbed.loads()} loads"

    print_row("Two workers, two units, 40 jobs one at a time", run(plain=False), run(plain=True))


def cold_job() -> None:
    def run(*, plain: bool) -> str:
        with open_testbed(max_wait=3) as testbed:
            testbed.worker(plain=plain)
            backlog = [testbed.send("a", 0.1, awaited=False) for _ in range(300)]
            testbed.started(backlog[10].id)
            sent = time.time()
            cold = testbed.send("b", awaited=False).id
            shown = f"{testbed.started(cold) - sent:.2f} s"
            if not plain:
                shown += f", with a load of {testbed.fleet.job(cold).info().timings.load:.2f} s"
            return shown

    print_row(
        "A cold job's start behind 100 ms jobs, `max_wait_seconds = 3`", run(plain=False), run(plain=True)
    )


def no_ops() -> None:
    rounds = [
        [
            no_op_rate(plain=False),
            no_op_rate(plain=False, client=True),
            *(no_op_rate(plain=True, prefetch=each) for each in PREFETCHES),
        ]
        for _ in range(ROUNDS)
    ]
    theirs, best = max((statistics.median(each[index] for each in rounds), index) for index in (2, 3))
    for index, source in enumerate(("a bare producer", "the client")):
        ours = statistics.median(each[index] for each in rounds)
        ratio = statistics.median(each[index] / each[best] for each in rounds)
        print_row(f"No-op jobs a second, on a backlog from {source}", f"{ours:.0f}", f"{theirs:.0f}", ratio)


def latency() -> None:
    def milliseconds(testbed: Testbed, *, client: bool) -> float:
        times = []
        for _ in range(200):
            time.sleep(0.03)
            start = time.perf_counter()
            if client:
                testbed.fleet.call("a", 0).result()
            else:
                testbed.send("a").get()
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times)

    with open_testbed() as testbed:
        testbed.worker(plain=True)
        theirs = milliseconds(testbed, client=False)
    with open_testbed() as testbed:
        testbed.worker()
        for source, client in (("a bare producer", False), ("the client", True)):
            ours = milliseconds(testbed, client=client)
            print_row(
                f"A lone warm no-op job from {source}, there and back", f"{ours:.1f} ms", f"{theirs:.1f} ms"
            )


def cancelled() -> None:
    """Time a job behind a backlog of cancelled jobs, and behind one of live jobs. Both include the unit's load."""

    def seconds(count: int, *, cancel: bool) -> float:
        with open_testbed() as testbed:
            testbed.worker()
            testbed.fleet.call("a", 0).result()
            testbed.fleet.evict(hold=3600)
            jobs = [testbed.fleet.call("a", 0) for _ in range(count)]
            if cancel:
                for job in jobs:
                    job.cancel()
            testbed.fleet.evict(hold=0.001)
            start = time.perf_counter()
            testbed.fleet.call("a", 0).result()
            return time.perf_counter() - start

    for count in (1_500, 20_000):
        ours, live = seconds(count, cancel=True), seconds(count, cancel=False)
        print_row(
            f"A job behind {count:,} cancelled ones", f"{ours:.1f} s, and {live:.1f} s behind live ones", ""
        )


if __name__ == "__main__":
    print("| Work | speechfleet | Plain Celery | Ratio |\n|---|---|---|---|")
    for measure in (interleaved, two_workers, cold_job, no_ops, latency, cancelled):
        if measure.__name__ in sys.argv or len(sys.argv) == 1:
            measure()
