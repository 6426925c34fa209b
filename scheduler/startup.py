"""The checks that a worker or beat makes of Redis as it starts, whichever command started it."""

import logging
import sys
from contextlib import suppress
from typing import Any

from celery import bootsteps
from redis import RedisError

from speechfleet.contract.settings import Settings
from speechfleet.contract.urls import without_secrets
from speechfleet.store.redis.client import connect, redis_url, result_url
from speechfleet.store.redis.errors import explain, refusal_advice
from speechfleet.store.redis.unsafe_settings import find_unsafe_settings

logger = logging.getLogger(__name__)

_UNREACHABLE_EXIT_STATUS = 3


class RedisCheck(bootsteps.StartStopStep):  # type: ignore[misc]
    """A Celery bootstep that warns of unsafe Redis settings, as soon as Redis first answers."""

    requires = ("celery.worker.consumer.connection:Connection",)

    def __init__(self, consumer: Any, **options: Any) -> None:
        super().__init__(consumer, **options)
        exit_if_refused(consumer.app.settings)
        self._unchecked = _urls(consumer.app.settings)

    def start(self, consumer: Any) -> None:
        for url in list(self._unchecked):
            with suppress(RedisError), connect(url, retries=0) as redis:
                for risk in find_unsafe_settings(redis):
                    logger.warning("Redis at %s %s", without_secrets(url), risk)
                self._unchecked.remove(url)


def exit_if_refused(settings: Settings) -> None:
    """Exit on a wrong password or certificate, which Celery would take for an outage and wait out for ever."""
    for url in _urls(settings):
        try:
            # The ping is retried, since a server that refuses a certificate may hang up before it says why.
            with connect(url, retries=2) as redis:
                redis.ping()
        except RedisError as error:
            if refusal_advice(error):
                logger.critical("%s", explain(error, without_secrets(url)).message)
                sys.exit(_UNREACHABLE_EXIT_STATUS)


def _urls(settings: Settings) -> list[str]:
    return list(dict.fromkeys((redis_url(settings), result_url(settings))))
