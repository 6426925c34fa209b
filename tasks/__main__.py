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
    """Not by way of Celery's command line, whose plugins take a fifth of a second to import."""
    if app.settings.log_format == "json":
        start_logging(app.settings, "worker")  # For the warnings that come before Celery sets up the log.
        vars(sys)["__stdout__"] = None  # Celery writes its notices of a shutdown there, past the log.
    if os.environ.pop(HELD_VARIABLE, None):
        sys.stdin.read()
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
    # Celery would call Ctrl-C a failure.
    was_asked = state.should_stop is not None or state.should_terminate is not None
    return 0 if was_asked else int(worker.exitcode or 0)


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
        # Python would search every module for garbage on its way out, while a command waits.
        gc.freeze()
