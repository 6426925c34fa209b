"""Sending a batch's jobs in groups, with one call to the fleet for each group."""

import os
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial

from speechfleet.client.batch.in_flight import BatchContext, InFlightRows, RowJob
from speechfleet.client.options import SubmitOptions
from speechfleet.client.transports.base import Submission, blocks_later_jobs
from speechfleet.contract.errors import FleetBusy, FleetError, FleetUnreachable, UnknownJob
from speechfleet.contract.status import ENDED
from speechfleet.store.files.input_roots import is_within
from speechfleet.store.files.transfer import is_http

#: The most jobs sent in one call. Redis serves no other client while its script accepts them.
_MAX_GROUP_JOBS = 128
#: The most bytes sent in one call. None of the call's jobs starts until all of their audio is uploaded.
_MAX_GROUP_BYTES = 16 * 2**20
#: After sending for this long, the batch collects results before it sends more.
_MAX_SENDING_SECONDS = 0.25
_ADMISSION_TIMEOUT_SECONDS = 10
#: The backoff after a refusal is capped, since an admin may raise the quota before it resets.
_MAX_BACKOFF_SECONDS = 60


class Sender:
    def __init__(self, context: BatchContext, in_flight: InFlightRows) -> None:
        self._context = context
        self._transport = context.transport
        self._in_flight = in_flight
        self._owner = self._transport.owner()
        self._is_within_roots = lru_cache(maxsize=64)(partial(is_within, roots=context.input_roots))
        #: What the sender is waiting for, to show in the batch's progress.
        self.activity: str | None = None
        #: The fleet's last refusal. The sender backs off after one, since each attempt may upload a file again.
        self._refusal: FleetBusy | None = None
        self._retry_at = 0.0
        #: The next group's size follows what admission accepts, so that few jobs are prepared only to be refused.
        self._group_jobs = _MAX_GROUP_JOBS

    def fill(self) -> bool:
        """Send as many jobs as the limiter and the fleet allow. Returns True if it stopped only at its time limit."""
        now = time.monotonic()
        self.activity = None
        self._in_flight.limiter.resize(now)
        if self._refusal and now < self._retry_at:
            self._show_refusal(self._refusal)
            return False
        try:
            while group := self._next_group():
                self._send(group)
                if time.monotonic() > now + _MAX_SENDING_SECONDS:
                    return True
        except FleetBusy as error:
            self._refusal = error
            self._retry_at = time.monotonic() + min(error.retry_after, _MAX_BACKOFF_SECONDS)
            self._group_jobs = 1
            self._show_refusal(error)
        except FleetUnreachable as error:
            if error.code != "redis_full":
                raise
            self.activity = "waiting for room in Redis"
        return False

    def on_jobs_ended(self) -> None:
        """End the backoff if the refusal may have been for the open jobs, since those that ended have made room."""
        if self._refusal and self._refusal.quota in (None, "max_active", "audio_hours_per_day"):
            self._refusal = None

    def _show_refusal(self, error: FleetBusy) -> None:
        cause = f"the quota {error.quota}" if error.quota else "admission"
        self.activity = None if self._in_flight.sent else f"waiting for {cause}"

    def _next_group(self) -> list[RowJob]:
        """The first unsent jobs. They stay in `unsent` until the fleet has accepted or refused them."""
        in_flight = self._in_flight
        group: list[RowJob] = []
        group_bytes = 0
        while len(group) < self._group_jobs:
            if len(in_flight.unsent) == len(group):
                if not in_flight.take_row():
                    break
                continue
            job = in_flight.unsent[len(group)]
            try:
                group_bytes += self._prepare(job)
            except FleetUnreachable:
                raise
            except FleetError as error:
                in_flight.fail(job, error)
                del in_flight.unsent[len(group)]
                continue
            if group and group_bytes > _MAX_GROUP_BYTES:
                break
            group.append(job)
        return group

    def _prepare(self, job: RowJob) -> int:
        """Build the job's request, and decide whether its audio is copied. Returns an estimate of the bytes sent."""
        is_new = job.prepared is None
        prepared = self._in_flight.request_of(job)
        if is_new and job.in_place:
            job.in_place = prepared.audio is not None and self._workers_can_read(prepared.audio)
        size = len(job.row.source_json) + len(prepared.text or "")
        if prepared.audio is None or job.in_place:
            return size
        # An HTTP download's size is unknown, so it counts as the most bytes that a group may have.
        return size + (_MAX_GROUP_BYTES if is_http(prepared.audio) else job.row.weight)

    def _workers_can_read(self, audio: str) -> bool:
        if not audio.isprintable():
            return False
        # Resolving a path is slow. Unless the file is a symlink, the cached answer for its folder holds for it too.
        is_link = os.path.islink(audio)  # noqa: PTH114  (faster than pathlib)
        if audio.startswith("/") and not is_link and audio not in self._context.input_roots:
            return self._is_within_roots(audio.rpartition("/")[0] + "/")
        return self._is_within_roots(audio)

    def _send(self, group: Sequence[RowJob]) -> None:
        in_flight = self._in_flight
        self._save_ids([job for job in group if job.nonce is None])
        # With jobs in flight, the batch's time is better spent collecting them than waiting for admission.
        timeout = 0 if in_flight.sent else _ADMISSION_TIMEOUT_SECONDS
        submissions = [self._submission(job, timeout) for job in group]
        replies = self._transport.finish(self._transport.submit_many(submissions))
        if len(replies) < len(group):
            self._group_jobs = len(replies)
        self._group_jobs = min(_MAX_GROUP_JOBS, 2 * self._group_jobs)
        for job, reply in zip(group, replies, strict=False):
            if isinstance(reply, str):
                in_flight.sent[reply] = job
            elif blocks_later_jobs(reply):
                raise reply
            else:
                in_flight.fail(job, reply)
            in_flight.unsent.popleft()

    def _submission(self, job: RowJob, timeout: float) -> Submission:
        prepared = self._in_flight.request_of(job)
        options = SubmitOptions(
            prepared.priority,
            admission_timeout=timeout,
            nonce=job.nonce,
            is_from_batch=True,
            in_place=job.in_place,
        )
        return Submission(prepared.request, options, prepared.audio)

    def _save_ids(self, jobs: Sequence[RowJob]) -> None:
        """Save the jobs' ids before they are sent, so that the next run finds the jobs if this one is killed."""
        self._cancel_superseded([job.row.last_job_id for job in jobs if job.row.last_job_id])
        database = self._context.database
        with database.single_commit():
            for job in jobs:
                job.nonce = str(uuid.uuid4())
                job_id = SubmitOptions(nonce=job.nonce).job_id(self._owner)
                self._context.reruns.record_request(job.row)
                database.execute(
                    "UPDATE outputs SET job = ?, essence = ? WHERE key = ?",
                    [job_id, job.row.request_digest, job.row.key],
                )

    def _cancel_superseded(self, job_ids: Sequence[str]) -> None:
        """Cancel earlier runs' open jobs for rows whose files or options have changed since."""
        for job_id, (state, _) in zip(job_ids, self._transport.read_states(job_ids), strict=True):
            if state and state not in ENDED:
                with suppress(UnknownJob):
                    self._transport.cancel(job_id)
