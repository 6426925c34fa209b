"""The peer: a plain Celery worker with an LRU cache of one model. It sends no events and acknowledges early."""

import os
from functools import lru_cache

import sleeper
from celery import Celery

url = os.environ["PLAIN_REDIS_URL"]
app = Celery(broker=url, backend=url)


@lru_cache(maxsize=1)
def model(unit: str):
    return sleeper.load()


@app.task(name="speechfleet.call")
def call(unit: str, payload: float) -> dict[str, float]:
    return {"value": model(unit)(payload)}
