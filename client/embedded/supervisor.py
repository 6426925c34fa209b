"""The process behind `up` and the embedded fleet. One runs for each `data_dir`.

It starts its workers before it imports any library, so that they and it do their imports at the same time.
"""

import gc
import json
import os
import signal
import sys

from speechfleet.client.embedded.processes import Supervised


def main() -> None:
    listener, lock, redis_server, workers = sys.argv[1:]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    held = {
        name: Supervised(name, command, variables, held=True)
        for name, command, variables in json.loads(workers)
    }
    gc.set_threshold(50_000)  # Imports make many objects and no garbage.
    from speechfleet.client.embedded.supervision import supervise

    supervise(int(listener), int(lock), redis_server, held)
    # At once, so that the last user's connection closes only as this process ends.
    os._exit(0)


if __name__ == "__main__":
    main()
