"""Running the fleet's app without the current folder on the import path.

`worker NAME [QUEUE]...` starts a worker. Anything else goes to Celery's command line.
"""

import gc
import os
import sys

from celery.utils.nodenames import default_nodename, host_format
from celery.worker import state

from speechfleet.contract.errors import SettingsError
from speechfleet.host.settings_loader import HELD_VARIABLE
from speechfleet.scheduler.logs import start_logging
from speechfleet.tasks import app


def _work(name: str, *queues: str) -> int:
    """Start a worker directly. Celery's command line would add a fifth of a second, to import its plugins."""
    if app.settings.log_format == "json":
        start_logging(app.settings, "worker")  # Some warnings come before Celery sets up logging.
        vars(sys)["__stdout__"] = None  # Celery prints shutdown notices there, and they are not JSON.
    if os.environ.pop(HELD_VARIABLE, None):
        sys.stdin.read()  # The supervisor closes stdin once Redis is ready.
    worker = app.Worker(
        hostname=host_format(default_nodename(name)),
        queues=list(queues) or None,
        loglevel="INFO",
        quiet=True,
        # Gossip makes every worker read every other's events, and mingling adds a second to each start.
        without_gossip=True,
        without_mingle=True,
    )
    worker.start()
    # A worker that was asked to stop exits with 0, although Celery's own exit code treats Ctrl-C as a failure.
    was_asked_to_stop = state.should_stop is not None or state.should_terminate is not None
    return 0 if was_asked_to_stop else int(worker.exitcode or 0)


if __name__ == "__main__":
    try:
        if sys.argv[1:2] == ["worker"]:
            sys.exit(_work(*sys.argv[2:]))
        if sys.argv[1:2] == ["flower"]:
            start_logging(app.settings, "flower")
        # Unless the app is named, Celery takes it from the variable APP, which many deployments set.
        app.start(["--app", "speechfleet.tasks:app", *sys.argv[1:]])
    except SettingsError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        # Skip the garbage collection at exit, which a command with an embedded fleet would wait for.
        gc.freeze()
