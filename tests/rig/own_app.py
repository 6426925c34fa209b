"""A user's own Celery app, which also sends jobs to the fleet from its tasks."""

import os
import time

from celery import Celery, current_app, shared_task

import speechfleet.tasks  # noqa: F401
from rig.loaders import load, note  # noqa: F401
from speechfleet.client import Fleet

app = Celery("mine", broker=os.environ["OWN_URL"], backend=os.environ["OWN_URL"])


@shared_task(name="mine.callback")
def callback(argument, *more):
    note(
        "callback",
        f"{os.environ.get('OWN_WORKER')} {argument if isinstance(argument, str) else argument['value']}",
    )


@app.task(name="mine.slow", acks_late=True)
def slow():
    note("slow", "began")
    while not os.path.exists("go"):  # noqa: PTH110
        time.sleep(0.02)


@app.task(name="mine.ask")
def ask():
    with Fleet() as fleet:
        fleet.call("echo", "good", link=callback.s()).result(30)
        failing = fleet.call("echo", {"raise": "x"}, link_error=callback.s())
    note("asked", f"{current_app.main} {app.conf.worker_prefetch_multiplier} {failing.id}")
