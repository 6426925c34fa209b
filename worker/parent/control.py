"""Celery's remote control commands, which the parent answers even while its child is busy."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from celery.worker.control import Panel, revoke
from celery.worker.state import REVOKE_EXPIRES
from kombu.utils.functional import maybe_list

from speechfleet.contract.requests import CallRequest
from speechfleet.scheduler.voice_check import VOICE_CHECK_COMMAND, VoiceCheck, reply_to_check
from speechfleet.store.jobs.leases import Leases
from speechfleet.store.jobs.records import Records
from speechfleet.store.redis.client import Redis
from speechfleet.worker.parent.heartbeat import logging_failure
from speechfleet.worker.parent.lease_keeper import LeaseKeeper


class RemoteControl:
    def __init__(self, redis: Redis, worker_id: str, keeper: LeaseKeeper, storage_url: str) -> None:
        self._redis, self._worker_id, self._keeper, self._storage_url = redis, worker_id, keeper, storage_url
        self._checkers = ThreadPoolExecutor(2, "voice check")

    def register(self) -> None:
        Panel.data["revoke"] = self._revoke
        Panel.data[VOICE_CHECK_COMMAND] = self._check_reference

    def _revoke(self, state: Any, task_id: Any, terminate: bool = False, **options: Any) -> Any:
        """Replace Celery's `revoke`, which never sees riders, and might kill the child after the revoked job ended."""
        job_ids = list(map(str, maybe_list(task_id) or []))
        with logging_failure():
            Records(self._redis).note_revoked(job_ids, int(REVOKE_EXPIRES))
        if terminate:
            with logging_failure():
                self._terminate(job_ids)
        return revoke(state, task_id, **options)

    def _terminate(self, job_ids: list[str]) -> None:
        """Cancel those of the jobs that this worker is running."""
        records = Records(self._redis)
        for lease in Leases(self._redis).of_worker(self._worker_id):
            if lease.job_id in job_ids and records.cancel(lease.job_id):
                record = records.get(lease.job_id)
                # A function's call can be stopped only by killing the process that runs it.
                if record and record.step_task == CallRequest.task:
                    self._keeper.kill_device_process(lease)

    def _check_reference(self, _: Any, token: str, url: str, name: str) -> None:
        """Check a voice's reference for a producer that can't decode audio itself, and reply through Redis."""
        check = VoiceCheck(url=url, name=name, storage_url=self._storage_url)
        self._checkers.submit(logging_failure()(reply_to_check), self._redis, token, check)
