"""What one real worker and its client ask of a real Redis, when Redis shows a large fleet around them."""

import json
import random
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import NamedTuple

from harness.testbed import Testbed, open_testbed
from speechfleet.contract.names import spellings
from speechfleet.store import keys
from speechfleet.store.fleet.demand import DemandReader


class Cost(NamedTuple):
    #: Those that clients send. A script counts as one.
    commands: float
    seconds: float


def measure_costs(workers: int, units: int) -> dict[str, Cost]:
    """A lead is a job that Celery brings, and a rider one that the child takes itself. Both include the client."""
    names = [f"u{number}" for number in range(units)]
    with open_testbed(units=names) as testbed:
        _invent_workers(testbed, workers, names)
        demand = DemandReader(testbed.redis, "nobody")

        def draw() -> None:
            testbed.redis.delete(keys.SHARED_DEMAND)
            demand.poll()

        drawing = Cost(0, _cost(testbed, lambda: [draw() for _ in range(200)]).seconds / 200)
        # Pinned, so that the costs below hold no drawings, and with no holder for the one unit that is used.
        testbed.redis.delete(keys.SHARED_DEMAND)
        look = demand.poll()
        drawn = {unit: asdict(demand) for unit, demand in look.units.items() if unit != "u0"}
        testbed.redis.delete(keys.WORKERS)
        unused = Cost(*(each / 10 for each in _cost(testbed, lambda: time.sleep(10))))
        testbed.worker()
        testbed.fleet.call("u0", 0).result()
        testbed.redis.set(keys.SHARED_DEMAND, json.dumps({"workers": workers, "units": drawn}))
        idle = Cost(*(each / 30 for each in _cost(testbed, lambda: time.sleep(30))))
        worker = Cost(idle.commands, idle.seconds - unused.seconds)

        def per_job(work: Callable[[], object]) -> Cost:
            return Cost(*(each / 200 for each in _cost(testbed, work, less=idle)))

        # Each lasts long enough to get its own poll of demand, and to be published on its own.
        lead = per_job(
            lambda: [(testbed.fleet.call("u0", 0.06).result(), time.sleep(0.01)) for _ in range(200)]
        )
        rider = per_job(
            lambda: [job.result() for job in [testbed.fleet.call("u0", 0.06) for _ in range(200)]]
        )
    return {"leads": lead, "riders": rider, "drawings": drawing, "worker-seconds": worker}


def _invent_workers(testbed: Testbed, workers: int, units: list[str]) -> None:
    probability, serves = random.Random(0), json.dumps({unit: spellings(unit) for unit in units})
    for number in range(workers):
        testbed.redis.zadd(keys.WORKERS, {f"w{number}": time.time() + 3600})
        warm = f",{','.join(probability.sample(units, 2))},"
        testbed.redis.hset(keys.presence(f"w{number}"), mapping={"serves": serves, "warm": warm})


def _cost(testbed: Testbed, work: Callable[[], object], less: Cost = Cost(0, 0)) -> Cost:  # noqa: B008
    """It does the work twice, since watching the commands costs Redis time. `less` is per second."""

    def processor() -> float:
        info = testbed.redis.info("cpu")
        return info["used_cpu_sys"] + info["used_cpu_user"]

    before, start = processor(), time.monotonic()
    work()
    used, elapsed = processor() - before, time.monotonic() - start
    sources: list[str] = []
    with testbed.redis.monitor() as monitor:

        def watch() -> None:
            while (seen := monitor.next_command())["command"] != "ECHO done":
                sources.append(seen["client_type"])

        watcher = threading.Thread(target=watch)
        watcher.start()
        start = time.monotonic()
        work()
        watched = time.monotonic() - start
        testbed.redis.echo("done")
        watcher.join()
    sent = sum(source != "lua" for source in sources)
    return Cost(sent - less.commands * watched, used - less.seconds * elapsed)
