"""A job's way in: check its request, store its audio, and pass admission."""

import hashlib
import json
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from redis import RedisError

from speechfleet.client.audio import open_audio
from speechfleet.client.uploads import Staging, copying, storage_of
from speechfleet.contract.errors import FleetBusy, FleetError
from speechfleet.contract.limits import MAX_KEY_CHARACTERS
from speechfleet.contract.names import fold
from speechfleet.contract.requests import Priority, Request
from speechfleet.contract.settings import Settings
from speechfleet.scheduler.admission import admit, refuse_if_blocked
from speechfleet.scheduler.routing import PRIORITIES
from speechfleet.store.files.storage import Uploads
from speechfleet.store.files.transfer import copy_audio
from speechfleet.store.fleet.config import FleetConfig, read_config
from speechfleet.store.fleet.metrics import count_refusal
from speechfleet.store.jobs.admission import AdmissionQueue
from speechfleet.store.jobs.records import Records
from speechfleet.store.jobs.spec import JobSpec
from speechfleet.store.redis.client import Redis
from speechfleet.store.redis.waits import Operation, Wait

#: A Celery signature, or a list of them.
Callbacks = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None

#: Stands in for the audio's URL, since a request is validated before its audio is uploaded.
AUDIO_PLACEHOLDER = "not copied yet"
#: A key decides its job's id, so it lasts exactly as long as the record does.
_KEYED_IDS = uuid.UUID("6f1d0c0e-5a53-4c7b-9a55-0d5b3e7c41a2")


@dataclass(frozen=True)
class Options:
    """What every job method takes, beside its request."""

    priority: Priority = "normal"
    idempotency_key: str | None = None
    admission_timeout: float | None = None
    link: Callbacks = None
    link_error: Callbacks = None
    #: For a batch, which saves each id first. Sending the same id again does nothing.
    job_id: str | None = None
    #: The audio is a location that the workers read, so it isn't copied.
    in_place: bool = False
    webhook: str | None = None


#: The options that are public. The rest are for batches and the gateway.
OPTION_DEFAULTS = {
    name: getattr(Options, name)
    for name in ("priority", "idempotency_key", "admission_timeout", "link", "link_error")
}


def split_arguments(kind: type[Request], arguments: Mapping[str, Any]) -> tuple[dict[str, Any], Options, Any]:
    """A job method's arguments, as its request's fields, its options and its audio."""
    fields = {name: value for name, value in arguments.items() if name not in OPTION_DEFAULTS}
    options = Options(**{name: arguments[name] for name in arguments.keys() & OPTION_DEFAULTS})
    if "audio" in kind.model_fields:
        return fields | {"audio": AUDIO_PLACEHOLDER}, options, fields["audio"]
    return fields, options, None


def submit(
    redis: Redis, settings: Settings, request: Request, options: Options, audio: Any
) -> Operation[str]:
    """Returns the job's id."""
    check_priority(options.priority)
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
    )
    timeout = _admission_timeout(options.admission_timeout, settings, fleet_config)
    keyed, has_audio = options.idempotency_key is not None, "audio" in type(request).model_fields
    job_id = _keyed_id(options.idempotency_key) if keyed else options.job_id or str(uuid.uuid4())
    digest = hashlib.sha256(_fingerprint(spec) if keyed else b"")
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
        stack.enter_context(nullcontext() if options.job_id else _counting_refusals(redis, unit))
        if has_audio:
            if not timeout:
                refuse_if_blocked(AdmissionQueue(redis), fleet_config.admission)
            sinks = [digest.update] if keyed else []
            spec.upload = spec.fields["audio"] = _upload(redis, stack, audio, fleet_config, sinks)
            yield Wait(0)  # A caller that was cancelled during the upload stops here.
        spec.digest = digest.hexdigest() if keyed else None
        yield from _accept(redis, job_id, spec, fleet_config, timeout, is_known=keyed or bool(options.job_id))
    # Another producer may have used the key meanwhile.
    if spec.digest and (first := Records(redis).get(job_id)):
        if spec.upload and spec.upload != first.spec.upload:
            Uploads(redis).delete(spec.upload)
        return _same_job(job_id, first.spec, spec.digest)
    return job_id


def check_priority(priority: str) -> Priority:
    if priority not in PRIORITIES:
        raise FleetError("invalid_request", f"priority must be high, normal or low, not {priority!r}.")
    return priority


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


def _keyed_id(key: object) -> str:
    if not (isinstance(key, str) and key.strip() and len(key) <= MAX_KEY_CHARACTERS):
        raise FleetError(
            "invalid_request", f"idempotency_key must be text of 1 to {MAX_KEY_CHARACTERS:,} characters."
        )
    return str(uuid.uuid5(_KEYED_IDS, json.dumps(key)))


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
    if not (isinstance(given, int | float) and given >= 0):
        raise FleetError("invalid_request", f"admission_timeout must be 0 or more seconds, not {given!r}.")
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


def _accept(
    redis: Redis, job_id: str, spec: JobSpec, fleet_config: FleetConfig, timeout: float, *, is_known: bool
) -> Operation[None]:
    queue = AdmissionQueue(redis)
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
