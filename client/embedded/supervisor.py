"""The entry point of the supervisor, which runs `up` and the embedded fleet. Each `data_dir` has at most one.

The workers are started before any library is imported here, so that their imports overlap the supervisor's own.
"""

import gc
import json
import os
import signal
import sys

from speechfleet.client.embedded.processes import SupervisedProcess


def main() -> None:
    listener, lock, redis_server, workers = sys.argv[1:]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    prestarted = {
        name: SupervisedProcess(name, command, variables, prestarted=True)
        for name, command, variables in json.loads(workers)
    }
    gc.set_threshold(50_000)  # Imports make many objects and no garbage, so collecting then wastes time.
    from speechfleet.client.embedded.supervision import supervise

    supervise(int(listener), int(lock), redis_server, prestarted)
    # Skipping Python's cleanup keeps the last user's socket open until the process has really ended.
    os._exit(0)


if __name__ == "__main__":
    main()
