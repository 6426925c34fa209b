"""How busy one Redis is with 1,000 workers' connections, and how soon an idle fleet starts a job. For Linux.

make bench-capacity
"""

import asyncio
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from harness.redis_costs import add_fake_workers, redis_cpu_seconds
from harness.replayed_fleet import Command, ReplayedWorker, Trace, recording
from harness.report import print_table
from harness.testbed import Testbed, open_testbed
from speechfleet.client import Fleet
from speechfleet.host.open_files import allow_open_files
from speechfleet.scheduler.policy.pacing import duty_share
from speechfleet.store import keys
from speechfleet.store.redis.full_memory import with_digest
from speechfleet.store.redis.scripts import assemble

WORKERS = 1000
UNITS = [f"u{number}" for number in range(50)]
JOBS_A_SECOND = 200
JOB_SECONDS = 0.06
#: Fleet-wide duties are shared out, so a short recording of one worker in a large fleet shows none. To count them, this
#: many workers replay a worker that was alone, and did them all.
WORKERS_ON_DUTY = round(WORKERS * duty_share(WORKERS))
TRACE_SECONDS = 30
SETTLE_SECONDS = 12
MEASURE_SECONDS = 30


def script_id(name: str) -> bytes:
    _, digest = with_digest(assemble(name))
    return digest.encode()


def record_trace(testbed: Testbed, port: int, worker_id: str) -> Trace:
    poll = script_id("poll_demand")

    def is_fetch(command: Command) -> bool:
        """A fetch's poll is the one that marks the worker as idle."""
        name, *arguments = command.arguments
        return name == b"BRPOP" or (arguments[:1] == [poll] and float(arguments[3]) > 0)

    time.sleep(SETTLE_SECONDS)
    with recording(port) as idle:
        time.sleep(TRACE_SECONDS)
    with recording(port) as busy:
        job = testbed.fleet.call("u0", JOB_SECONDS)
        time.sleep(0.5)
    fetches = list(filter(is_fetch, idle))
    last_read = max(at for at, each in enumerate(fetches) if each.arguments[0] == b"BRPOP")
    sent = next(each.at for each in busy if script_id("admit_jobs") in each.arguments)
    ended = next(each.at for each in busy if each.at > sent + JOB_SECONDS and is_fetch(each))
    return Trace(
        worker_id,
        [each for each in idle if not is_fetch(each)],
        TRACE_SECONDS,
        fetches[last_read - 1 : last_read + 1],
        [each._replace(at=each.at - sent) for each in busy if sent < each.at < ended and not is_fetch(each)],
        job.id,
    )


def send_jobs(config: Path, rate: float) -> list[float]:
    """Send jobs at a steady rate through the real client, and wait for each. Returns their seconds in the queue."""

    def send_and_wait(due: float) -> float:
        time.sleep(max(0, due - time.monotonic()))
        job = fleet.call("u0", JOB_SECONDS)
        job.result(60)
        return job.info().timings.queue

    with Fleet(config=config) as fleet, ThreadPoolExecutor(100) as threads:
        start = time.monotonic()
        return list(
            threads.map(send_and_wait, (start + at / rate for at in range(int(rate * MEASURE_SECONDS))))
        )


async def measure(testbed: Testbed, port: int, traces: list[Trace]) -> list[list[str]]:
    workers = asyncio.gather(*(ReplayedWorker(port, trace).run() for trace in traces))
    rows = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
        await asyncio.wrap_future(client.submit(time.sleep, SETTLE_SECONDS))
        for rate in (1, JOBS_A_SECOND):
            before, start = redis_cpu_seconds(testbed), time.monotonic()
            waits = await asyncio.wrap_future(
                client.submit(send_jobs, testbed.folder / "speechfleet.toml", rate)
            )
            seconds = time.monotonic() - start
            busy = (redis_cpu_seconds(testbed) - before) / seconds
            present = testbed.redis.zcard(keys.WORKERS)
            wait = 1000 * statistics.median(waits)
            rows.append([f"{present:,}", f"{len(waits) / seconds:.0f}", f"{busy:.2f}", f"{wait:.1f}"])
    if workers.done():
        workers.result()
    workers.cancel()
    await asyncio.gather(workers, return_exceptions=True)
    return rows


def main() -> None:
    allow_open_files(4 * WORKERS)
    with open_testbed(units=UNITS) as testbed:
        port = urlsplit(testbed.url).port or 0
        worker = testbed.worker()
        waits = []
        for _ in range(50):
            job = testbed.fleet.call("u0", 0)
            job.result()
            waits.append(job.info().timings.queue)
            time.sleep(0.13)
        print(
            f"One real worker starts a job after {1000 * statistics.median(waits):.1f} ms, at the median.\n"
        )
        (worker_id,) = testbed.redis.zrange(keys.WORKERS, 0, -1)
        alone = record_trace(testbed, port, worker_id)
        add_fake_workers(testbed, WORKERS - 1, UNITS)
        among_many = record_trace(testbed, port, worker_id)
        worker.terminate()
        worker.wait()
        testbed.redis.delete(keys.WORKERS)
        traces = [alone] * WORKERS_ON_DUTY + [among_many] * (WORKERS - WORKERS_ON_DUTY)
        rows = asyncio.run(measure(testbed, port, traces))
    print_table(("Workers", "Jobs a second", "Redis's cores", "Median wait in the queue, ms"), rows)


if __name__ == "__main__":
    main()
