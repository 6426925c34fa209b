"""Submitting jobs straight to Redis: check their requests, store their audio, and pass admission.

A batch submits a group of jobs at once, and a single job is a group of one. `admit` runs the Lua script that writes
each job's record and queues its message, where a worker then finds it.
"""

import hashlib
import json
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from redis import RedisError

from speechfleet.client.audio import audio_name, open_audio
from speechfleet.client.options import Callbacks, SubmitOptions
from speechfleet.client.transports.base import Submission, SubmitReply, producer_admission_timeout
from speechfleet.client.transports.expected_audio import expected_audio_seconds
from speechfleet.client.transports.uploads import (
    StreamedUpload,
    copy_file,
    deleting_on_failure,
    mounted_storage,
)
from speechfleet.client.transports.voice_registry import VoiceRegistry
from speechfleet.contract.errors import FleetBusy, FleetError, FleetUnreachable
from speechfleet.contract.keys import Caller
from speechfleet.contract.names import fold
from speechfleet.contract.requests import AudioRequest
from speechfleet.contract.settings import Settings
from speechfleet.contract.urls import shown_name
from speechfleet.scheduler.admission import admit, count_admissible
from speechfleet.store.files.outputs import folder_url
from speechfleet.store.files.storage import Uploads, sync_stored, write_stored
from speechfleet.store.files.transfer import copy_audio
from speechfleet.store.fleet.config import FleetConfig, read_config
from speechfleet.store.fleet.metrics import count_refusal
from speechfleet.store.jobs.admission import AdmissionQueue
from speechfleet.store.jobs.records import Records
from speechfleet.store.jobs.spec import JobSpec
from speechfleet.store.jobs.usage import check_priority_quota, check_quotas
from speechfleet.store.redis.client import Redis
from speechfleet.store.redis.waits import Operation, Wait

#: A group's clips are uploaded in parallel, since each upload mostly waits for an fsync or for S3.
_MAX_UPLOAD_THREADS = 8


@dataclass
class _PendingJob:
    """A job whose request has been checked, on its way to admission."""

    id: str
    spec: JobSpec
    options: SubmitOptions
    audio: Any
    #: The file name for the audio's copy in storage, or None if the job needs no copy.
    copy_name: str | None
    #: A hash of the request and the audio, which detects an idempotency key that is reused for another request.
    digest: "hashlib._Hash | None"
    #: The job's id once it is accepted, or its error once it is refused.
    reply: SubmitReply | None = None


class Submitter:
    """Sends one group of jobs, with the same few calls to Redis whatever its size. Methods raise `RedisError`."""

    def __init__(self, redis: Redis, settings: Settings, caller: Caller, voices: VoiceRegistry) -> None:
        self._redis = redis
        self._settings = settings
        self._caller = caller
        self._voices = voices
        self._records = Records(redis)
        self._uploads = Uploads(redis)
        self._queue = AdmissionQueue(redis, caller)
        self._fleet_config = read_config(redis, settings)

    def submit(self, group: Sequence[Submission]) -> Operation[list[SubmitReply]]:
        """Send the jobs, and return each one's id or error, up to the first that was neither accepted nor refused."""
        checked = [self._check(each) for each in group]
        jobs = [each for each in checked if isinstance(each, _PendingJob)]
        self._answer_duplicates(jobs)
        if new_jobs := _unanswered(jobs):
            with _counting_refusals(self._redis, new_jobs[0]):
                yield from self._send(new_jobs)
        replies = []
        for each in checked:
            reply = each.reply if isinstance(each, _PendingJob) else each
            if reply is None:
                break
            replies.append(reply)
        return replies

    def _check(self, submission: Submission) -> _PendingJob | FleetError:
        try:
            return self._prepare(submission)
        except FleetError as error:
            return error

    def _prepare(self, submission: Submission) -> _PendingJob:
        options, audio = submission.options, submission.audio
        request = self._voices.resolve_units(submission.request, self._fleet_config, options.references)
        options.check()
        check_priority_quota(self._caller, options.priority)
        spec = JobSpec(
            task=request.task,
            unit=self._fleet_config.unit_for(request),
            priority=options.priority,
            fields=request.model_dump(exclude_defaults=True),
            previous=[],
            envelope={"callbacks": _signatures(options.link), "errbacks": _signatures(options.link_error)},
            checked=True,
            webhook=options.webhook,
            webhook_format=options.webhook_format,
            owner=self._caller.name,
            is_metered=options.is_metered,
        )
        digest = copy_name = None
        if options.idempotency_key is not None:
            digest = hashlib.sha256(b"".join([_fingerprint(spec), *options.references.values()]))
        if options.in_place:
            spec.fields["audio"] = audio
        elif isinstance(audio, StreamedUpload):
            spec.upload = spec.fields["audio"] = audio.url
            spec.upload_name = shown_name(audio.name)
        elif isinstance(request, AudioRequest):
            copy_name = audio_name(audio)
            spec.upload_name = shown_name(audio if isinstance(audio, str) else copy_name)
        if digest and copy_name is None and "audio" in spec.fields:
            _hash_audio(spec.upload or audio.encode(), digest.update)
        return _PendingJob(options.job_id(self._caller.name), spec, options, audio, copy_name, digest)

    def _answer_duplicates(self, jobs: Sequence[_PendingJob]) -> None:
        """Reply to resent jobs that the fleet already has, so that their audio isn't uploaded again.

        Any duplicate that is missed here is still detected at admission.
        """
        storing = [each for each in jobs if each.copy_name is not None or each.options.references]
        for job in self._with_records([each for each in storing if each.options.nonce and not each.digest]):
            job.reply = job.id
        for job in jobs:
            if job.digest and (first := self._records.get(job.id)):
                with _error_as_reply(job):
                    if job.copy_name is not None:
                        _hash_audio(job.audio, job.digest.update)
                    job.reply = _check_same_request(job.id, first.spec, job.digest.hexdigest())

    def _send(self, jobs: list[_PendingJob]) -> Operation[None]:
        admission = self._fleet_config.admission
        timeout = producer_admission_timeout(jobs[0].options, self._settings)
        if timeout is None:
            timeout = admission.timeout_seconds
        if any(each.copy_name is not None for each in jobs):
            # Limits are checked before the upload as well, so that no audio is copied for a job that is refused.
            if jobs[0].copy_name is not None:
                check_quotas(self._redis, self._caller, is_live=not jobs[0].spec.is_metered)
            jobs = jobs[: count_admissible(self._queue, admission, len(jobs), timeout)]
        with ExitStack() as stack:
            stack.callback(self._clean_up_unanswered, jobs)
            if copied := [each for each in jobs if each.copy_name is not None]:
                self._copy_all(copied, stack)
                yield Wait(0)  # A caller that was cancelled during the upload stops here.
            ready = _unanswered(jobs)
            for job in ready:
                self._complete_spec(job, stack)
            if not ready:
                return
            count = yield from admit(self._queue, {each.id: each.spec for each in ready}, admission, timeout)
            for job in ready[:count]:
                with _error_as_reply(job):
                    job.reply = self._confirm(job)

    def _copy_all(self, jobs: Sequence[_PendingJob], stack: ExitStack) -> None:
        """Upload the jobs' audio. The copies are protected from cleanup until `stack` closes."""
        storage = mounted_storage(self._fleet_config)
        copies = [(each, self._uploads.new_url(storage, each.copy_name or "")) for each in jobs]
        stack.enter_context(self._uploads.keeping(*(url for _, url in copies)))
        count = min(len(copies), _MAX_UPLOAD_THREADS)
        if count == 1:
            # A single upload may be long, so it runs on this thread, where Ctrl-C stops it.
            self._copy(copies)
            return
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(self._copy, (copies[first::count] for first in range(count))))

    def _copy(self, copies: Sequence[tuple[_PendingJob, str]]) -> None:
        for job, url in copies:
            with (
                _error_as_reply(job),
                deleting_on_failure(self._uploads, url),
                open_audio(job.audio) as (file, name),
            ):
                sinks = [job.digest.update] if job.digest else []
                copy_file(url, file, name, sinks, "later" if job.options.is_durable else "never")
                job.spec.upload = job.spec.fields["audio"] = url
        for job, url in copies:
            if job.spec.upload and job.options.is_durable:
                sync_stored(url)

    def _complete_spec(self, job: _PendingJob, stack: ExitStack) -> None:
        spec = job.spec
        if references := job.options.references:
            spec.folder, spec.references = _store_references(
                self._redis, stack, references, self._fleet_config
            )
        if self._caller.quotas.audio_hours_per_day and spec.has_audio and spec.is_metered:
            spec.reserved_seconds = expected_audio_seconds(spec)
        if job.digest:
            spec.digest = job.digest.hexdigest()

    def _confirm(self, job: _PendingJob) -> str:
        """Return an admitted job's id, unless another producer used its idempotency key for another request first."""
        spec = job.spec
        if spec.digest and (first := self._records.get(job.id)):
            if spec.upload and spec.upload != first.spec.upload:
                self._uploads.delete(spec.upload)
            return _check_same_request(job.id, first.spec, spec.digest)
        return job.id

    def _clean_up_unanswered(self, jobs: Sequence[_PendingJob]) -> None:
        """Delete the uploads of jobs that got no reply and were not accepted.

        Redis may have accepted a job before its reply was lost. Such a job is cancelled, unless it is idempotent.
        """
        left = _unanswered(jobs)
        if not left:
            return
        with suppress(RedisError):
            self._queue.leave(left[0].id)
            left = [each for each in left if each.spec.upload or not each.options.is_idempotent]
            accepted = {each.id for each in self._with_records(left)}
            for job in left:
                if job.id not in accepted:
                    if job.spec.upload:
                        self._uploads.delete(job.spec.upload)
                elif not job.options.is_idempotent:
                    self._records.cancel(job.id)  # The producer will never learn the job's id.

    def _with_records(self, jobs: Sequence[_PendingJob]) -> list[_PendingJob]:
        states = self._records.read_states([each.id for each in jobs])
        return [job for job, (state, _) in zip(jobs, states, strict=True) if state]


def _unanswered(jobs: Sequence[_PendingJob]) -> list[_PendingJob]:
    return [each for each in jobs if each.reply is None]


@contextmanager
def _error_as_reply(job: _PendingJob) -> Iterator[None]:
    """Catch an error that concerns only this job and store it as the job's reply, so that the other jobs go on."""
    try:
        yield
    except FleetUnreachable:
        raise
    except FleetError as error:
        job.reply = error


def _hash_audio(audio: Any, sink: Callable[[bytes], None]) -> None:
    with open_audio(audio) as (file, name):
        copy_audio(file, name, sink)


@contextmanager
def _counting_refusals(redis: Redis, job: _PendingJob) -> Iterator[None]:
    try:
        yield
    except FleetBusy:
        if not job.options.is_from_batch:
            with suppress(RedisError):
                count_refusal(redis, job.spec.unit)
        raise


def _fingerprint(spec: JobSpec) -> bytes:
    """The canonical bytes by which two requests with one idempotency key are compared, apart from their audio."""
    fields = {name: value for name, value in spec.fields.items() if name not in ("audio", "unit")}
    # The round trip through JSON turns all dict keys into strings, since keys of mixed types can't be sorted.
    return json.dumps(json.loads(json.dumps([spec.task, fold(spec.unit), fields])), sort_keys=True).encode()


def _check_same_request(job_id: str, first: JobSpec, digest: str) -> str:
    if first.digest != digest:
        raise FleetError(
            "idempotency_conflict",
            f"This idempotency_key belongs to job {job_id}, whose request or audio differs. Use a new key.",
        )
    return job_id


def _store_references(
    redis: Redis, stack: ExitStack, references: Mapping[str, bytes], fleet_config: FleetConfig
) -> tuple[str, dict[str, str]]:
    """Returns a new folder for the job, and each reference's URL in it."""
    folder = folder_url(mounted_storage(fleet_config), uuid.uuid4().hex)
    stack.enter_context(Uploads(redis).keeping(folder))
    urls = {name: f"{folder}reference-{number}" for number, name in enumerate(references)}
    for name, url in urls.items():
        write_stored(url, [references[name]])
    return folder, urls


def _signatures(callbacks: Callbacks) -> list[dict[str, Any]]:
    listed = [callbacks] if isinstance(callbacks, Mapping) else callbacks or []
    if not isinstance(listed, Sequence) or not all(
        isinstance(each, Mapping) and "task" in each for each in listed
    ):
        raise FleetError("invalid_request", "link and link_error take a Celery signature, or a list of them.")
    return [{"args": [], "kwargs": {}, "options": {}, **each} for each in listed]
