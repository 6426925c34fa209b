"""The rate and memory of `speechfleet batch`, how busy it keeps a worker, and how long urgent jobs wait behind it.

make bench-batches SPEECH=/path/to/speech [ARGS="--only busy"]
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import threading
import time
import timeit
from contextlib import suppress
from pathlib import Path

import numpy as np

from harness.measuring import cpu_seconds, mebibytes_at_peak
from harness.no_ops import PREFETCHES, no_op_rate
from harness.testbed import SPEECHFLEET, Testbed, open_testbed
from speechfleet.store.fleet.presence import Presence

ROUNDS = 3
NO_OP_ROWS = 20_000
SYNCED_ROWS = 10_000


def run_command(testbed: Testbed, *args: str) -> tuple[float, float]:
    """Run a speechfleet command, and return its seconds and its peak memory in MiB. Linux only."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [SPEECHFLEET, *args], cwd=testbed.folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    peak = 0.0
    while process.poll() is None:
        with suppress(IndexError):  # A process that has just ended has no VmHWM line.
            peak = mebibytes_at_peak(Path(f"/proc/{process.pid}/status").read_text())
        time.sleep(0.05)
    assert process.returncode == 0
    return time.perf_counter() - start, peak


def write_no_ops(testbed: Testbed, count: int) -> None:
    with (testbed.folder / "rows.csv").open("w") as file:
        file.writelines(itertools.chain(["unit,payload,id\n"], (f"a,0,{each}\n" for each in range(count))))


def rate(_: Path) -> None:
    """Time the whole command, from its start to its last file, against plain Celery draining a full queue."""

    redis_costs = []

    def ours() -> float:
        with open_testbed() as testbed:
            testbed.worker()
            testbed.fleet.call("a", 0).result()
            write_no_ops(testbed, NO_OP_ROWS)
            before = cpu_seconds([testbed.redis_process])
            seconds, _ = run_command(testbed, "batch", "rows.csv", "--out", "out")
            redis_costs.append((cpu_seconds([testbed.redis_process]) - before) / NO_OP_ROWS)
            return NO_OP_ROWS / seconds

    rounds = np.array(
        [[ours(), *(no_op_rate(plain=True, prefetch=each) for each in PREFETCHES)] for _ in range(ROUNDS)]
    )
    own, peers = rounds[:, 0], rounds[:, 1:]
    peer = peers[:, np.median(peers, axis=0).argmax()]
    print(
        f"No-op rows a second: {np.median(own):,.0f}. Plain Celery's no-op tasks: {np.median(peer):,.0f}. "
        f"Ratio: {np.median(own / peer):.2f}. Redis's CPU time for a row: {1000 * np.median(redis_costs):.2f} ms.",
        flush=True,
    )


def rows(_: Path) -> None:
    """Time manifests of growing length, each run once and then again with every row already done."""
    with open_testbed() as testbed:
        testbed.worker()
        for count in (1_000, 10_000, 100_000):
            write_no_ops(testbed, count)
            runs = [
                [run_command(testbed, "batch", "rows.csv", "--out", f"{count}-{number}") for _ in range(2)]
                for number in range(ROUNDS)
            ]
            first, again = np.median(runs, axis=0)
            print(
                f"{count:,} rows: {first[0]:.1f} s and {first[1]:.0f} MiB. "
                f"Again: {again[0]:.1f} s and {again[1]:.0f} MiB.",
                flush=True,
            )


def durability(_: Path) -> None:
    """Compare Redis's policies for syncing its append-only file, in alternating rounds on one fleet."""
    with open_testbed() as testbed:
        testbed.redis.config_set("appendonly", "yes")
        testbed.worker()
        testbed.fleet.call("a", 0).result()
        write_no_ops(testbed, SYNCED_ROWS)

        def measure(policy: str, out: str) -> tuple[float, float]:
            testbed.redis.config_set("appendfsync", policy)
            trips = timeit.repeat(lambda: testbed.fleet.call("a", 0).result(), number=1, repeat=100)
            seconds, _ = run_command(testbed, "batch", "rows.csv", "--out", out)
            return 1000 * statistics.median(trips), SYNCED_ROWS / seconds

        policies = ("everysec", "always")
        rounds = [[measure(each, f"{each}-{number}") for each in policies] for number in range(ROUNDS)]
        for policy, (trip, rows_per_second) in zip(policies, np.median(rounds, axis=0), strict=True):
            print(
                f"{policy}: a lone job takes {trip:.1f} ms, and a batch makes {rows_per_second:,.0f} rows a second."
            )
        with (testbed.folder / "probe").open("ab", buffering=0) as file:
            syncs = timeit.repeat(lambda: (file.write(b"x" * 200), os.fsync(file)), number=1, repeat=100)
        print(f"One sync takes {1000 * statistics.median(syncs):.2f} ms on this disk.")


def busy(speech: Path) -> None:
    clips = sorted((speech / "clips").resolve().glob("*.flac"))
    with open_testbed() as testbed:
        testbed.worker()
        testbed.fleet.transcribe(clips[0], unit="asr-fast").result()
        lines = (json.dumps({"audio": str(each), "unit": "asr-fast", "language": "en"}) for each in clips * 4)
        (testbed.folder / "clips.jsonl").write_text("\n".join(lines))
        batch = threading.Thread(target=run_command, args=(testbed, "batch", "clips.jsonl", "--out", "out"))
        batch.start()
        stages, urgent = [], []
        next_at = time.monotonic() + 10
        while batch.is_alive():
            stages.append(Presence(testbed.redis).workers()[0].status().stages)
            if time.monotonic() > next_at:
                urgent.append(
                    testbed.fleet.transcribe(clips[0], unit="asr-fast", language="en", priority="high")
                )
                next_at += 13
            time.sleep(0.05)
        at_work = statistics.mean(
            bool(each.preparing + each.ready + each.decoding + each.finalizing) for each in stages
        )
        print(
            f"At work: {at_work:.1%}. Decoding: {statistics.mean(each.decoding > 0 for each in stages):.1%}."
        )
        decode_seconds = [
            job.timings.decode for job in testbed.fleet.jobs(limit=1000) if job.priority == "low"
        ]
        for job in urgent:
            job.result()
        waits = [job.info().timings.queue for job in urgent]
        print(f"A clip's batch: {statistics.median(decode_seconds):.1f} s at the median.")
        print("High jobs waited, in s:", *(f"{each:.1f}" for each in waits))


def main() -> None:
    measures = {"rate": [rate], "rows": [rows], "durability": [durability], "busy": [busy] * ROUNDS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path)
    parser.add_argument("--only", choices=measures)
    options = parser.parse_args()
    if options.only in (None, "busy") and not (options.speech / "clips").is_dir():
        parser.error("give the folder of labelled speech: make bench-batches SPEECH=/path/to/speech")
    for name, runs in measures.items():
        if options.only in (None, name):
            for measure in runs:
                measure(options.speech)


if __name__ == "__main__":
    main()
