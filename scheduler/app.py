"""The Celery app. It takes nothing from `CELERY_*` variables, and leaves the process's own app alone."""

import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

from celery import Celery
from celery.backends.redis import RedisBackend
from kombu import Exchange, Queue

from speechfleet.contract.settings import Settings
from speechfleet.scheduler.routing import queue_names, route
from speechfleet.store import keys
from speechfleet.store.connection import celery_url, plain_url, redis_url

SWEEP_TASK = "speechfleet.sweep"
ORDER_TASK = "speechfleet.order"
_VISIBILITY_SECONDS = 15


class FleetApp(Celery):  # type: ignore[misc]
    """The settings are read on first use, so importing an app does nothing."""

    def __init__(self, settings: Callable[[], Settings], *, results: bool = True) -> None:
        super().__init__("speechfleet", set_as_current=False, loader="app", fixups=[])
        self._read_settings = settings
        self._results = results
        self.add_defaults(lambda: _configuration(self.settings))

    @cached_property
    def settings(self) -> Settings:
        return self._read_settings()

    # Celery lets CELERY_BROKER_URL and CELERY_RESULT_BACKEND outrank any setting, so each URL is passed by hand.
    def connection_for_read(self, url: str | None = None, **options: Any) -> Any:
        return super().connection_for_read(url or self.conf["fleet_broker"], **options)

    def connection_for_write(self, url: str | None = None, **options: Any) -> Any:
        return super().connection_for_write(url or self.conf["fleet_broker"], **options)

    def connection(self, hostname: str | None = None, *args: Any, **options: Any) -> Any:
        return super().connection(hostname or self.conf["fleet_broker"], *args, **options)

    broker_connection = connection

    def _get_backend(self) -> Any:
        # A client reads outcomes from the record, and with a backend Celery would subscribe to every job.
        self.backend_cls = f"{RedisBackend.__module__}:RedisBackend" if self._results else "disabled"
        if not self._results:
            return super()._get_backend()
        return RedisBackend(app=self, url=self.conf["fleet_results"].removeprefix("redis+"))


def _configuration(settings: Settings) -> dict[str, Any]:
    broker = redis_url(settings)
    results = celery_url(settings.result_url or broker)
    queues = [name for unit in settings.units for name in queue_names(unit)]
    sweep_seconds = settings.residency.sweep_seconds
    return {
        "fleet_broker": celery_url(broker),
        "fleet_results": results,
        "broker_url": celery_url(broker),
        "result_backend": results,
        "accept_content": ["json"],
        "task_queues": [Queue(name, Exchange(name), routing_key=name) for name in queues],
        "task_routes": [route],
        "result_expires": settings.retention.job_seconds or None,
        "result_backend_always_retry": True,
        "broker_connection_max_retries": None,
        "broker_connection_retry_on_startup": True,
        "broker_transport_options": {
            "queue_order_strategy": "speechfleet.scheduler.routing:ArbiterOrder",
            # This brings back a bare producer's message whose worker died before it took the lease. Under
            # kombu's own key names, it would also run again the long tasks of the user's other apps.
            "visibility_timeout": _VISIBILITY_SECONDS,
            "unacked_restore_interval": 2,
            "unacked_restore_throttle": 1,
            "unacked_key": keys.UNACKED,
            "unacked_index_key": keys.UNACKED_INDEX,
            "unacked_mutex_key": f"{keys.UNACKED}:mutex",
            "unacked_mutex_expire": _VISIBILITY_SECONDS,
            "socket_connect_timeout": 5,
        },
        "control_exchange": "speechfleet",
        # One job at a time on one device. Unlike `solo`, prefork keeps answering while a model holds the GIL.
        "worker_pool": "prefork",
        "worker_concurrency": 1,
        "worker_prefetch_multiplier": 1,
        "worker_pool_start_method": "spawn" if sys.platform == "darwin" else "fork",
        "worker_proc_alive_timeout": 120,
        # Celery waits this long for a dead child's last result, and ours are all in the record.
        "worker_lost_wait": 0.1,
        "worker_send_task_events": True,
        "worker_disable_rate_limits": True,
        "worker_cancel_long_running_tasks_on_connection_loss": False,
        # Together these keep Celery from publishing a failure of its own when the child dies.
        "task_acks_late": True,
        "task_reject_on_worker_lost": True,
        "beat_scheduler": "speechfleet.scheduler.beat:FleetScheduler",
        "beat_schedule": {"sweep": {"task": SWEEP_TASK, "schedule": sweep_seconds}} if sweep_seconds else {},
        "worker_pool_restarts": True,
        "beat_max_loop_interval": 2,
        "redbeat_redis_url": plain_url(broker),
        "redbeat_redis_options": {},
        "redbeat_key_prefix": keys.BEAT,
        "redbeat_lock_timeout": 10,
    }
