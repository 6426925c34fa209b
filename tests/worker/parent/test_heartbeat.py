import json
import subprocess
import sys
import time

from rig import until
from speechfleet.store import keys

SCRIPT = """
import os, threading, time
from speechfleet.worker.parent.heartbeat import between_forks

no_fork, importing, begun = between_forks(), threading.Lock(), threading.Event()

def duty():
    with no_fork, importing:
        begun.set()
        time.sleep(0.3)

threading.Thread(target=duty).start()
begun.wait()
if os.fork() == 0:
    os._exit(importing.locked())
print(os.wait()[1])
"""


def test_child_inherits_no_lock_that_a_heartbeat_thread_held():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT]) == b"0\n"


def test_duty_that_hangs_does_not_keep_a_child_from_being_forked():
    script = SCRIPT.replace("time.sleep(0.3)", "time.sleep(3600)").replace(
        "target=duty", "target=duty, daemon=True"
    )
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"256\n"


def test_worker_in_a_large_fleet_leaves_recovery_to_others_and_takes_it_up_when_they_are_gone(site):
    def recoveries_within(renewals):
        """How often recovery ran while the worker renewed its presence that many times."""
        times, expiries = set(), set()
        while len(expiries) <= renewals:
            times.add(site.redis.hget(keys.RECOVERY_CLOCK, "at"))
            expiries.add(site.redis.zscore(keys.WORKERS, worker_id))
            time.sleep(0.1)
        return len(times) - 1

    site.worker()
    (worker_id,) = until(lambda: site.redis.zrange(keys.WORKERS, 0, -1))
    peers = {f"peer{number}": time.time() + 600 for number in range(100_000)}
    site.redis.set(keys.SHARED_DEMAND, json.dumps({"workers": len(peers), "units": {}}))
    site.redis.zadd(keys.WORKERS, peers)
    recoveries_within(2)
    assert recoveries_within(2) == 0
    assert site.fleet.call("echo", 1).result(30).value == 1
    site.redis.zrem(keys.WORKERS, *peers)
    until(lambda: recoveries_within(1))
