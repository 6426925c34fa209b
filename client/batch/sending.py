"""Sending a batch's jobs, many to a call."""

import os
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial

from speechfleet.client.batch.flight import BatchContext, Entry, Flight
from speechfleet.client.options import Options
from speechfleet.client.transports.base import Submission, holds_back_others
from speechfleet.contract.errors import FleetBusy, FleetError, FleetUnreachable, UnknownJob
from speechfleet.contract.status import ENDED
from speechfleet.store.files.input_roots import is_within
from speechfleet.store.files.transfer import is_http

#: Redis serves nobody else while it accepts a group, and none of a group's jobs starts before all are uploaded.
_GROUP_JOBS, _GROUP_BYTES = 128, 16 * 2**20
_SENDING_SECONDS = 0.25
_ADMISSION_SECONDS = 10
#: A quota may be raised, so it is tried again after at most this.
_QUOTA_SECONDS = 60


class Sender:
    def __init__(self, context: BatchContext, flight: Flight) -> None:
        self._context, self._flight, self._transport = context, flight, context.transport
        self._owner = self._transport.owner()
        self._is_within_roots = lru_cache(maxsize=64)(partial(is_within, roots=context.roots))
        #: What sending waits for, if that is worth telling.
        self.activity: str | None = None
        #: A gateway's refusal, and until when it stands if no job ends. Each try would upload a file again.
        self._refusal: tuple[FleetBusy, float] | None = None
        #: It shrinks to what admission lets in, so that few jobs are prepared only to be held back.
        self._group_jobs = _GROUP_JOBS

    def fill(self) -> bool:
        """Send what the window and the fleet have room for. Returns True if it stopped only for time."""
        now, self.activity = time.monotonic(), None
        self._flight.window.resize(now)
        if self._refusal and now < self._refusal[1]:
            self._note_waiting(self._refusal[0])
            return False
        try:
            while group := self._next_group():
                self._send(group)
                if time.monotonic() > now + _SENDING_SECONDS:
                    return True
        except FleetBusy as error:
            self._refusal = error, time.monotonic() + min(error.retry_after, _QUOTA_SECONDS)
            self._group_jobs = 1
            self._note_waiting(error)
        except FleetUnreachable as error:
            if error.code != "redis_full":
                raise
            self.activity = "waiting for room in Redis"
        return False

    def note_ends(self) -> None:
        """Some of the batch's jobs have ended, which makes room under a limit on open jobs."""
        if self._refusal and self._refusal[0].quota in (None, "max_active"):
            self._refusal = None

    def _note_waiting(self, error: FleetBusy) -> None:
        cause = f"the quota {error.quota}" if error.quota else "admission"
        self.activity = None if self._flight.sent else f"waiting for {cause}"

    def _next_group(self) -> list[Entry]:
        """The first unsent rows. They stay unsent until the fleet has answered for them."""
        flight, group, size = self._flight, list[Entry](), 0
        while len(group) < self._group_jobs:
            if len(flight.unsent) == len(group):
                if not flight.take_row():
                    break
                continue
            entry = flight.unsent[len(group)]
            try:
                size += self._prepare(entry)
            except FleetUnreachable:
                raise
            except FleetError as error:
                flight.fail(entry, error)
                del flight.unsent[len(group)]
                continue
            if group and size > _GROUP_BYTES:
                break
            group.append(entry)
        return group

    def _prepare(self, entry: Entry) -> int:
        """Make the row's request, and decide whether its audio is copied. Returns about how many bytes it sends."""
        is_new, item = entry.item is None, self._flight.item(entry)
        if is_new and entry.in_place:
            entry.in_place = item.audio is not None and self._workers_read(item.audio)
        size = len(entry.row["row"]) + len(item.text or "")
        if item.audio is None or entry.in_place:
            return size
        # A download may be of any size, so it goes alone.
        return size + (_GROUP_BYTES if is_http(item.audio) else int(entry.row["weight"]))

    def _workers_read(self, audio: str) -> bool:
        if not audio.isprintable():
            return False
        # Resolving a path is slow, and a plain file lies where its folder does.
        is_link = os.path.islink(audio)  # noqa: PTH114  (faster)
        by_folder = audio.startswith("/") and not is_link and audio not in self._context.roots
        return self._is_within_roots(audio.rpartition("/")[0] + "/" if by_folder else audio)

    def _send(self, group: Sequence[Entry]) -> None:
        flight = self._flight
        self._save_ids([entry for entry in group if entry.nonce is None])
        # While jobs are in flight, it collects them instead of waiting for admission.
        timeout = 0 if flight.sent else _ADMISSION_SECONDS
        submissions = [self._submission(entry, timeout) for entry in group]
        replies = self._transport.finish(self._transport.submit_many(submissions))
        self._group_jobs = min(
            _GROUP_JOBS, 2 * (len(replies) if len(replies) < len(group) else self._group_jobs)
        )
        for entry, reply in zip(group, replies, strict=False):
            if isinstance(reply, str):
                flight.sent[reply] = entry
            elif holds_back_others(reply):
                raise reply
            else:
                flight.fail(entry, reply)
            flight.unsent.popleft()

    def _submission(self, entry: Entry, timeout: float) -> Submission:
        item = self._flight.item(entry)
        options = Options(
            item.priority,
            admission_timeout=timeout,
            nonce=entry.nonce,
            is_of_batch=True,
            in_place=entry.in_place,
        )
        return Submission(item.request, options, item.audio)

    def _save_ids(self, entries: Sequence[Entry]) -> None:
        """Each id is on disk before its job is sent, so a run that is killed can find all its jobs again."""
        self._cancel([entry.row["job"] for entry in entries if entry.row["job"]])
        database = self._context.database
        with database.one_commit():
            for entry in entries:
                row, entry.nonce = entry.row, str(uuid.uuid4())
                self._context.corrections.note_request(row)
                saved = [Options(nonce=entry.nonce).job_id(self._owner), row["essence"], row["key"]]
                database.run("UPDATE outputs SET job = ?, essence = ? WHERE key = ?", saved)

    def _cancel(self, job_ids: Sequence[str]) -> None:
        """These are earlier runs' jobs, whose files or options have changed since."""
        for job_id, (state, _) in zip(job_ids, self._transport.glance(job_ids), strict=True):
            if state and state not in ENDED:
                with suppress(UnknownJob):
                    self._transport.cancel(job_id)
