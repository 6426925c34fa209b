"""Jobs' way in: check their requests, store their audio, and pass admission. One job is a group of one."""

import hashlib
import itertools
import json
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from redis import RedisError

from speechfleet.client.audio import audio_name, open_audio
from speechfleet.client.options import Callbacks, Options
from speechfleet.client.transports.base import Reply, Submission
from speechfleet.client.transports.enrolment import Enrolment
from speechfleet.client.transports.uploads import Staging, copy_file, deleting_on_failure, storage_of
from speechfleet.contract.errors import FleetBusy, FleetError, FleetUnreachable
from speechfleet.contract.keys import Caller
from speechfleet.contract.names import fold
from speechfleet.contract.requests import AudioRequest
from speechfleet.contract.settings import Settings
from speechfleet.scheduler.admission import admit, count_room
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

#: A copy of a short clip mostly waits, for a disk's sync or for S3's answer.
_COPYING_THREADS = 8


@dataclass
class _Draft:
    """A job whose request has been checked."""

    id: str
    spec: JobSpec
    options: Options
    audio: Any
    #: The name for its audio's copy, if one is to be made.
    copy_name: str | None
    #: Of its request and its audio, if it has an idempotency key.
    digest: "hashlib._Hash | None"
    #: None until it is accepted or refused.
    reply: Reply | None = None


class Submitter:
    """Sends one group of jobs, with the same few calls to Redis whatever its size. It raises Redis's own errors."""

    def __init__(self, redis: Redis, settings: Settings, caller: Caller, voices: Enrolment) -> None:
        self._redis, self._settings, self._caller, self._voices = redis, settings, caller, voices
        self._records, self._uploads, self._queue = (
            Records(redis),
            Uploads(redis),
            AdmissionQueue(redis, caller),
        )
        self._fleet_config = read_config(redis, settings)

    def submit(self, group: Sequence[Submission]) -> Operation[list[Reply]]:
        """As `Transport.submit_many`."""
        checked = [self._check(each) for each in group]
        drafts = [each for each in checked if isinstance(each, _Draft)]
        self._find_repeats(drafts)
        if drafts := _unanswered(drafts):
            # A batch retries by itself, so its refusals are not counted.
            first = drafts[0]
            with (
                nullcontext()
                if first.options.is_of_batch
                else _counting_refusals(self._redis, first.spec.unit)
            ):
                yield from self._send(drafts)
        replies = (each.reply if isinstance(each, _Draft) else each for each in checked)
        return list(filter(None, itertools.takewhile(bool, replies)))

    def _check(self, submission: Submission) -> _Draft | FleetError:
        try:
            return self._draft(submission)
        except FleetError as error:
            return error

    def _draft(self, submission: Submission) -> _Draft:
        options, audio = submission.options, submission.audio
        request = self._voices.with_unit(submission.request, options.references)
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
            owner=self._caller.name,
            is_metered=options.is_metered,
        )
        digest = copy_name = None
        if options.idempotency_key is not None:
            digest = hashlib.sha256(b"".join([_fingerprint(spec), *options.references.values()]))
        if options.in_place:
            spec.fields["audio"] = audio
        elif isinstance(audio, Staging):
            spec.upload = spec.fields["audio"] = audio.url
        elif isinstance(request, AudioRequest):
            copy_name = audio_name(audio)
        if digest and copy_name is None and "audio" in spec.fields:
            _hash_audio(spec.upload or audio.encode(), digest.update)
        return _Draft(options.job_id(self._caller.name), spec, options, audio, copy_name, digest)

    def _find_repeats(self, drafts: Sequence[_Draft]) -> None:
        """Answer the jobs that were sent before, so that nothing is stored for them. Admission finds any others."""
        storing = [each for each in drafts if each.copy_name is not None or each.options.references]
        for draft in self._with_records([each for each in storing if each.options.nonce and not each.digest]):
            draft.reply = draft.id
        for draft in drafts:
            if draft.digest and (first := self._records.get(draft.id)):
                with _refusing(draft):
                    if draft.copy_name is not None:
                        _hash_audio(draft.audio, draft.digest.update)
                    draft.reply = _same_job(draft.id, first.spec, draft.digest.hexdigest())

    def _send(self, drafts: list[_Draft]) -> Operation[None]:
        admission = self._fleet_config.admission
        timeout = _admission_timeout(drafts[0].options.admission_timeout, self._settings, self._fleet_config)
        if any(each.copy_name is not None for each in drafts):
            if drafts[0].copy_name is not None:
                check_quotas(self._redis, self._caller, has_audio=True)
            drafts = drafts[: count_room(self._queue, admission, len(drafts), timeout)]
        with ExitStack() as stack:
            stack.callback(self._withdraw, drafts)
            if copied := [each for each in drafts if each.copy_name is not None]:
                self._copy_all(copied, stack)
                yield Wait(0)  # A caller that was cancelled during the upload stops here.
            for draft in (ready := _unanswered(drafts)):
                self._complete(draft, stack)
            if not ready:
                return
            count = yield from admit(self._queue, {each.id: each.spec for each in ready}, admission, timeout)
            for draft in ready[:count]:
                with _refusing(draft):
                    draft.reply = self._confirm(draft)

    def _copy_all(self, drafts: Sequence[_Draft], stack: ExitStack) -> None:
        """The copies are kept until the stack closes."""
        storage = storage_of(self._fleet_config)
        copies = [(each, self._uploads.place(storage, each.copy_name or "")) for each in drafts]
        stack.enter_context(self._uploads.keeping(*(url for _, url in copies)))
        if (count := min(len(copies), _COPYING_THREADS)) == 1:
            self._copy(copies)  # A lone copy may be long, and on this thread Ctrl-C stops it.
            return
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(self._copy, (copies[first::count] for first in range(count))))

    def _copy(self, copies: Sequence[tuple[_Draft, str]]) -> None:
        for draft, url in copies:
            with (
                _refusing(draft),
                deleting_on_failure(self._uploads, url),
                open_audio(draft.audio) as (file, name),
            ):
                copy_file(url, file, name, [draft.digest.update] if draft.digest else [])
                draft.spec.upload = draft.spec.fields["audio"] = url
        for draft, url in copies:
            if draft.spec.upload:
                sync_stored(url)

    def _complete(self, draft: _Draft, stack: ExitStack) -> None:
        spec = draft.spec
        if references := draft.options.references:
            spec.folder, spec.references = _store_references(
                self._redis, stack, references, self._fleet_config
            )
        if draft.digest:
            spec.digest = draft.digest.hexdigest()

    def _confirm(self, draft: _Draft) -> str:
        """An accepted job's id. Another producer may have used its idempotency key meanwhile."""
        spec = draft.spec
        if spec.digest and (first := self._records.get(draft.id)):
            if spec.upload and spec.upload != first.spec.upload:
                self._uploads.delete(spec.upload)
            return _same_job(draft.id, first.spec, spec.digest)
        return draft.id

    def _withdraw(self, drafts: Sequence[_Draft]) -> None:
        """Leave nothing of the jobs that have no reply. Redis may have accepted them all the same."""
        if not (left := _unanswered(drafts)):
            return
        with suppress(RedisError):
            self._queue.leave(left[0].id)
            left = [each for each in left if each.spec.upload or not each.options.can_be_found_again]
            accepted = {each.id for each in self._with_records(left)}
            for draft in left:
                if draft.id not in accepted:
                    if draft.spec.upload:
                        self._uploads.delete(draft.spec.upload)
                elif not draft.options.can_be_found_again:
                    self._records.cancel(draft.id)  # Its producer will never learn its id.

    def _with_records(self, drafts: Sequence[_Draft]) -> list[_Draft]:
        states = self._records.glance([each.id for each in drafts])
        return [draft for draft, (state, _) in zip(drafts, states, strict=True) if state]


def _unanswered(drafts: Sequence[_Draft]) -> list[_Draft]:
    return [each for each in drafts if each.reply is None]


@contextmanager
def _refusing(draft: _Draft) -> Iterator[None]:
    """A fault of one job's own becomes its reply, and touches no other job."""
    try:
        yield
    except FleetUnreachable:
        raise
    except FleetError as error:
        draft.reply = error


def _hash_audio(audio: Any, sink: Callable[[bytes], None]) -> None:
    with open_audio(audio) as (file, name):
        copy_audio(file, name, sink)


@contextmanager
def _counting_refusals(redis: Redis, unit: str) -> Iterator[None]:
    try:
        yield
    except FleetBusy:
        with suppress(RedisError):
            count_refusal(redis, unit)
        raise


def _fingerprint(spec: JobSpec) -> bytes:
    """What makes two requests the same, beside their audio's bytes."""
    fields = {name: value for name, value in spec.fields.items() if name not in ("audio", "unit")}
    # Twice, since keys of several types can be sorted only once they are text.
    return json.dumps(json.loads(json.dumps([spec.task, fold(spec.unit), fields])), sort_keys=True).encode()


def _same_job(job_id: str, first: JobSpec, digest: str) -> str:
    if first.digest != digest:
        raise FleetError(
            "idempotency_conflict",
            f"This idempotency_key belongs to job {job_id}, whose request or audio differs. Use a new key.",
        )
    return job_id


def _admission_timeout(given: float | None, settings: Settings, fleet_config: FleetConfig) -> float:
    """Limits are the workers' to set, but how long to wait is the producer's, if it says."""
    own = settings.admission
    if given is None:
        return (own if "timeout_seconds" in own.model_fields_set else fleet_config.admission).timeout_seconds
    return given


def _store_references(
    redis: Redis, stack: ExitStack, references: Mapping[str, bytes], fleet_config: FleetConfig
) -> tuple[str, dict[str, str]]:
    """Returns a new folder for the job, and each reference's URL in it."""
    folder = folder_url(storage_of(fleet_config), uuid.uuid4().hex)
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
