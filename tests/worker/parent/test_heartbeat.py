import subprocess
import sys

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
