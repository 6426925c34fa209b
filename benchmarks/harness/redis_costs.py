"""What one real worker and its client cost a real Redis, in a fleet whose other workers are fake entries."""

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

_REPEATS = 200
#: Long enough that each job gets its own poll of demand, and is published on its own.
_JOB_SECONDS = 0.06


class Cost(NamedTuple):
    #: The commands that clients send. A script counts as one.
    commands: float
    #: Redis's CPU time.
    seconds: float

    def per(self, count: float) -> "Cost":
        return Cost(self.commands / count, self.seconds / count)


def measure_costs(workers: int, units: int) -> dict[str, Cost]:
    """The cost of a job that Celery fetches, a rider, a demand update, and a second of an idle worker.

    A job's cost includes its client's commands.
    """
    names = [f"u{number}" for number in range(units)]
    with open_testbed(units=names) as testbed:
        add_fake_workers(testbed, workers, names)
        reader = DemandReader(testbed.redis, "nobody")

        def update_demand() -> None:
            for _ in range(_REPEATS):
                testbed.redis.delete(keys.SHARED_DEMAND)
                reader.poll()

        def send_one_at_a_time() -> None:
            for _ in range(_REPEATS):
                testbed.fleet.call("u0", _JOB_SECONDS).result()
                time.sleep(0.01)

        def send_backlog() -> None:
            for job in [testbed.fleet.call("u0", _JOB_SECONDS) for _ in range(_REPEATS)]:
                job.result()

        update = Cost(0, _cost(testbed, update_demand).seconds / _REPEATS)
        # The shared demand is stored with no expiry, so that the later costs include no update of it.
        # The one unit in use is left out, so that it seems to be warm on no other worker.
        testbed.redis.delete(keys.SHARED_DEMAND)
        demand = {unit: asdict(each) for unit, each in reader.poll().units.items() if unit != "u0"}
        testbed.redis.delete(keys.WORKERS)
        no_worker = _cost(testbed, lambda: time.sleep(10)).per(10)
        testbed.worker()
        testbed.fleet.call("u0", 0).result()
        testbed.redis.set(keys.SHARED_DEMAND, json.dumps({"workers": workers, "units": demand}))
        add_fake_workers(testbed, workers, names)
        time.sleep(10)
        idle = _cost(testbed, lambda: time.sleep(30)).per(30)
        return {
            "fetched jobs": _cost(testbed, send_one_at_a_time, less=idle).per(_REPEATS),
            "riders": _cost(testbed, send_backlog, less=idle).per(_REPEATS),
            "demand updates": update,
            "worker-seconds": Cost(idle.commands, idle.seconds - no_worker.seconds),
        }


def add_fake_workers(testbed: Testbed, workers: int, units: list[str]) -> None:
    rng = random.Random(0)
    serves = json.dumps({unit: spellings(unit) for unit in units})
    for number in range(workers):
        testbed.redis.zadd(keys.WORKERS, {f"w{number}": time.time() + 3600})
        warm = f",{','.join(rng.sample(units, 2))},"
        testbed.redis.hset(keys.presence(f"w{number}"), mapping={"serves": serves, "warm": warm})


def redis_cpu_seconds(testbed: Testbed) -> float:
    info = testbed.redis.info("cpu")
    return info["used_cpu_sys"] + info["used_cpu_user"]


def _cost(testbed: Testbed, work: Callable[[], object], less: Cost = Cost(0, 0)) -> Cost:  # noqa: B008
    """The work's cost, minus `less` for each second. The work runs twice, since MONITOR costs Redis CPU time."""
    before, start = redis_cpu_seconds(testbed), time.monotonic()
    work()
    used, elapsed = redis_cpu_seconds(testbed) - before, time.monotonic() - start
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
