"""The Celery app. It takes nothing from `CELERY_*` variables, and leaves the process's own app alone."""

import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

from celery.backends.base import DisabledBackend
from celery.loaders.base import BaseLoader
from kombu import Exchange, Queue, pools

from speechfleet.contract.settings import Settings
from speechfleet.scheduler.backend import ResultBackend
from speechfleet.scheduler.broker import BrokerConnection, flower_options, stock_url
from speechfleet.scheduler.logs import CeleryLogging
from speechfleet.scheduler.routing import queue_names, route
from speechfleet.scheduler.startup import RedisCheck
from speechfleet.store import keys
from speechfleet.store.redis import overrides
from speechfleet.store.redis.client import Redis, connect, redis_url, result_url

#: A worker sends this to itself when a part that was waiting for its input needs the device.
RESUME_TASK = "speechfleet.resume"
SWEEP_TASK = "speechfleet.sweep"
#: The task that carries a `WorkerCommand`.
COMMAND_TASK = "speechfleet.command"
#: How a worker starts its child. macOS needs spawn, since a forked child can't use the GPU or many system libraries.
START_METHOD = "spawn" if sys.platform == "darwin" else "fork"
_VISIBILITY_TIMEOUT_SECONDS = 15


class _Loader(BaseLoader):  # type: ignore[misc]
    def read_configuration(self, env: str = "") -> None:
        """Read nothing. Celery would import the CELERY_CONFIG_MODULE, whose settings would override the fleet's."""


class FleetApp(overrides.App):
    """The fleet's Celery app. Its settings are read on first use, so importing an app does nothing."""

    def __init__(self, settings: Callable[[], Settings], *, results: bool = True) -> None:
        super().__init__("speechfleet", set_as_current=False, loader=_Loader, fixups=[], log=CeleryLogging)
        self._read_settings = settings
        self._results = results
        self.add_defaults(lambda: _configuration(self.settings))
        self.steps["consumer"].add(RedisCheck)

    @cached_property
    def settings(self) -> Settings:
        return self._read_settings()

    @cached_property
    def redbeat_redis(self) -> Redis:
        """RedBeat uses this client, if the app has it, instead of making its own."""
        return connect(redis_url(self.settings), retries=1)

    @property
    def pool(self) -> Any:
        # kombu's pool limit is global, and Celery would set it to this app's. Adopting it leaves other apps alone.
        if self._pool is None:
            self.conf.broker_pool_limit = pools.get_limit()
        return super().pool

    def open_broker(self, transport_options: dict[str, Any]) -> Any:
        """Open a connection to the fleet's Redis.

        Celery's own URL is ignored, since CELERY_BROKER_URL may have set it.
        """
        options = self.conf.broker_transport_options | transport_options
        return BrokerConnection.to(redis_url(self.settings), options)

    def make_backend(self) -> Any:
        # Clients get no result backend. They read outcomes from records, and Celery would subscribe to every job.
        return (ResultBackend if self._results else DisabledBackend)(app=self)


def _configuration(settings: Settings) -> dict[str, Any]:
    broker = redis_url(settings)
    tls, sentinel = flower_options(broker)
    queues = [name for unit in settings.units for name in queue_names(unit)]
    sweep_seconds = settings.residency.sweep_seconds
    return {
        # The broker's and backend's URLs are only for display, as by `inspect conf`, so they hold no password.
        "broker_url": stock_url(broker),
        "result_backend": stock_url(result_url(settings)),
        "redbeat_redis_url": stock_url(broker),
        "broker_use_ssl": tls,
        "accept_content": ["json"],
        "task_queues": [Queue(name, Exchange(name), routing_key=name) for name in queues],
        "task_routes": [route],
        "result_expires": settings.retention.job_seconds or None,
        "result_backend_always_retry": True,
        "broker_connection_max_retries": None,
        "broker_connection_retry_on_startup": True,
        "broker_channel_error_retry": True,
        "broker_transport_options": {
            "queue_order_strategy": "speechfleet.scheduler.routing:QueueRanking",
            # If a worker dies between fetching a bare producer's message and leasing it, kombu restores the message
            # after this timeout. The `unacked` keys are our own, or kombu would restore other apps' long tasks too.
            "visibility_timeout": _VISIBILITY_TIMEOUT_SECONDS,
            "unacked_restore_interval": 2,
            "unacked_restore_throttle": 1,
            "unacked_key": keys.UNACKED,
            "unacked_index_key": keys.UNACKED_INDEX,
            "unacked_mutex_key": f"{keys.UNACKED}:mutex",
            "unacked_mutex_expire": _VISIBILITY_TIMEOUT_SECONDS,
            # The seconds between pings, by which a worker notices a Redis that went silent with its connections open.
            "health_check_interval": 5,
            **sentinel,
        },
        "control_exchange": "speechfleet",
        # One child serves the one device. Unlike `solo`, prefork stays responsive while a model holds the GIL.
        "worker_pool": "prefork",
        "worker_consumer": "speechfleet.worker.parent.messages:FleetConsumer",
        "worker_concurrency": 1,
        "worker_prefetch_multiplier": 1,
        "worker_pool_start_method": START_METHOD,
        # The seconds that a child gets to start. It may first test each engine on its GPU, for up to 100 s each.
        "worker_proc_alive_timeout": 360,
        # Celery waits this long for a dead child's last result. The wait is short, since results are in the record.
        "worker_lost_wait": 0.1,
        "worker_send_task_events": True,
        "worker_disable_rate_limits": True,
        "worker_cancel_long_running_tasks_on_connection_loss": False,
        # Late acks with rejection keep Celery from publishing a failure of its own when the child dies.
        "task_acks_late": True,
        "task_reject_on_worker_lost": True,
        "beat_scheduler": "speechfleet.scheduler.beat:FleetScheduler",
        "beat_schedule": {"sweep": {"task": SWEEP_TASK, "schedule": sweep_seconds}} if sweep_seconds else {},
        "worker_pool_restarts": True,
        "beat_max_loop_interval": 2,
        "redbeat_redis_options": {},
        "redbeat_key_prefix": keys.BEAT,
        "redbeat_lock_timeout": 10,
    }
