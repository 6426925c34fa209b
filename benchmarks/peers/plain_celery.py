"""A plain Celery worker with an LRU cache of one model. It sends no events and acknowledges early."""

import os
from functools import lru_cache

from celery import Celery

from harness import fake_model

url = os.environ["PLAIN_REDIS_URL"]
app = Celery(broker=url, backend=url)


@lru_cache(maxsize=1)
def model(unit: str):
    return fake_model.load()


@app.task(name="speechfleet.call")
def call(unit: str, payload: float) -> dict[str, float]:
    return {"value": model(unit)(payload)}
