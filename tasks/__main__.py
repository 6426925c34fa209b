"""Celery's command line for the fleet's app, without the current folder on the import path."""

import sys

from speechfleet.tasks import app

if __name__ == "__main__":
    app.start(sys.argv[1:])
