"""A job's way in: check its request, store its audio, and pass admission."""

import hashlib
import json
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

from redis import RedisError

from speechfleet.client.audio import open_audio
from speechfleet.client.options import Callbacks, Options
from speechfleet.client.transports.uploads import Staging, copying, storage_of
from speechfleet.contract.errors import FleetBusy, FleetError
from speechfleet.contract.keys import Caller
from speechfleet.contract.names import fold
from speechfleet.contract.requests import Request
from speechfleet.contract.settings import Settings
from speechfleet.scheduler.admission import admit, refuse_if_blocked
from speechfleet.store.files.outputs import folder_url
from speechfleet.store.files.storage import Uploads, write_stored
from speechfleet.store.files.transfer import copy_audio
from speechfleet.store.fleet.config import FleetConfig, read_config
from speechfleet.store.fleet.metrics import count_refusal
from speechfleet.store.jobs.admission import AdmissionQueue
from speechfleet.store.jobs.records import Records
from speechfleet.store.jobs.spec import JobSpec
from speechfleet.store.jobs.usage import check_priority_quota, check_quotas
from speechfleet.store.redis.client import Redis
from speechfleet.store.redis.waits import Operation, Wait


def submit(
    redis: Redis, settings: Settings, caller: Caller, request: Request, options: Options, audio: Any
) -> Operation[str]:
    """Returns the job's id."""
    options.check()
    check_priority_quota(caller, options.priority)
    fleet_config = read_config(redis, settings)
    unit = fleet_config.unit_for(request)
    spec = JobSpec(
        task=request.task,
        unit=unit,
        priority=options.priority,
        fields=request.model_dump(exclude_defaults=True),
        envelope={"callbacks": _signatures(options.link), "errbacks": _signatures(options.link_error)},
        checked=True,
        webhook=options.webhook,
        owner=caller.name,
        is_metered=options.is_metered,
    )
    timeout = _admission_timeout(options.admission_timeout, settings, fleet_config)
    keyed, has_audio = options.idempotency_key is not None, "audio" in type(request).model_fields
    job_id, queue = options.job_id(caller.name), AdmissionQueue(redis, caller)
    digest = hashlib.sha256(b"".join([_fingerprint(spec), *options.references.values()]) if keyed else b"")
    if options.nonce and not keyed and Records(redis).state(job_id):
        return job_id
    if options.in_place or isinstance(audio, Staging):
        has_audio, spec.fields["audio"] = False, audio if options.in_place else audio.url
        spec.upload = None if options.in_place else audio.url
        if keyed:
            _hash_audio(audio.encode() if options.in_place else audio.url, digest.update)
    if keyed and (first := Records(redis).get(job_id)):
        if has_audio:
            _hash_audio(audio, digest.update)
        return _same_job(job_id, first.spec, digest.hexdigest())
    with ExitStack() as stack:
        # A batch retries by itself, so its refusals are not counted.
        stack.enter_context(nullcontext() if options.is_of_batch else _counting_refusals(redis, unit))
        if has_audio:
            check_quotas(redis, caller, has_audio=True)
            if not timeout:
                refuse_if_blocked(queue, fleet_config.admission)
            sinks = [digest.update] if keyed else []
            spec.upload = spec.fields["audio"] = _upload(redis, stack, audio, fleet_config, sinks)
            yield Wait(0)  # A caller that was cancelled during the upload stops here.
        if options.references:
            spec.folder, spec.references = _store_references(redis, stack, options.references, fleet_config)
        spec.digest = digest.hexdigest() if keyed else None
        yield from _accept(
            redis, queue, job_id, spec, fleet_config, timeout, is_known=options.can_be_found_again
        )
    # Another producer may have used the key meanwhile.
    if spec.digest and (first := Records(redis).get(job_id)):
        if spec.upload and spec.upload != first.spec.upload:
            Uploads(redis).delete(spec.upload)
        return _same_job(job_id, first.spec, spec.digest)
    return job_id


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


def _upload(
    redis: Redis,
    stack: ExitStack,
    audio: Any,
    fleet_config: FleetConfig,
    sinks: Sequence[Callable[[bytes], None]],
) -> str:
    storage = storage_of(fleet_config)
    with open_audio(audio) as (file, name):
        url = Uploads(redis).place(storage, name)
        stack.enter_context(copying(redis, url, file, name, sinks))
    return url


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


def _accept(
    redis: Redis,
    queue: AdmissionQueue,
    job_id: str,
    spec: JobSpec,
    fleet_config: FleetConfig,
    timeout: float,
    *,
    is_known: bool,
) -> Operation[None]:
    try:
        yield from admit(queue, job_id, spec, fleet_config.admission, timeout)
    except BaseException:
        with suppress(RedisError):
            if not queue.leave(job_id):
                if spec.upload:
                    Uploads(redis).delete(spec.upload)
            elif not is_known:
                Records(redis).cancel(job_id)  # Its producer will never learn its id.
        raise


def _signatures(callbacks: Callbacks) -> list[dict[str, Any]]:
    listed = [callbacks] if isinstance(callbacks, Mapping) else callbacks or []
    if not isinstance(listed, Sequence) or not all(
        isinstance(each, Mapping) and "task" in each for each in listed
    ):
        raise FleetError("invalid_request", "link and link_error take a Celery signature, or a list of them.")
    return [{"args": [], "kwargs": {}, "options": {}, **each} for each in listed]
