"""Celery's command line for the fleet's app, without the current folder on the import path."""

import gc
import sys

from speechfleet.contract.errors import SettingsError
from speechfleet.tasks import app

if __name__ == "__main__":
    try:
        # Unless the app is named, Celery takes it from the variable APP, which many deployments set.
        app.start(["--app", "speechfleet.tasks:app", *sys.argv[1:]])
    except SettingsError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        # Python would search every module for garbage on its way out, while a command waits.
        gc.freeze()
