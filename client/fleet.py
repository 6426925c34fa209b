"""The client: sending jobs, looking them up, and managing the workers' units."""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar, get_args

from speechfleet.client.audio import Audio
from speechfleet.client.embedded import Attachment, Role, attach
from speechfleet.client.job import Job, Link
from speechfleet.client.residency import Hold, evict_units
from speechfleet.client.submitting import OPTION_DEFAULTS, Options, split_arguments, submit
from speechfleet.client.voices import Voices
from speechfleet.contract.config import load_settings
from speechfleet.contract.errors import FleetError, FleetUnreachable, JobRefused
from speechfleet.contract.limits import MAX_HOLD_SECONDS, MAX_LISTED_JOBS
from speechfleet.contract.names import UNIT_NAME, find_unit, suggest
from speechfleet.contract.requests import (
    AlignRequest,
    CallRequest,
    DiarizeRequest,
    GenerateRequest,
    Priority,
    Request,
    SpeakersRequest,
    SpeakRequest,
    TranscribeRequest,
)
from speechfleet.contract.results import CallResult, Diarization, Generation, Speech, Transcript
from speechfleet.contract.status import BatchStatus, FleetStatus, JobInfo, State
from speechfleet.scheduler.admission import admission_status
from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.cancelling import cancel_all
from speechfleet.scheduler.dispatch import count_waiting, send_sweep
from speechfleet.store.fleet.config import read_config
from speechfleet.store.fleet.holds import held_units
from speechfleet.store.fleet.presence import Presence
from speechfleet.store.jobs.admission import AdmissionQueue
from speechfleet.store.jobs.listing import list_jobs
from speechfleet.store.redis.client import connect, redis_errors
from speechfleet.store.redis.waits import Operation, finish

Method = TypeVar("Method", bound=Callable[..., Any])


def _takes(kind: type[Request]) -> Callable[[Method], Method]:
    """Show the request's fields and the job's options in the method's signature, for `help` and `inspect`."""

    def describe(method: Method) -> Method:
        signature = inspect.signature(method)
        *own, rest = signature.parameters.values()
        defaults = {name: field.default for name, field in kind.model_fields.items()} | OPTION_DEFAULTS
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, default in defaults.items()
            if name not in signature.parameters
        ]
        vars(method)["__signature__"] = signature.replace(parameters=[*own, *keywords, rest])
        return method

    return describe


class Fleet:
    """A connection to a fleet, safe to share between threads.

    With no `redis_url` here or in the settings, it joins the embedded fleet, and starts it if need be.
    """

    _role: Role = "jobs"

    def __init__(self, redis_url: str | None = None, *, config: str | os.PathLike[str] | None = None) -> None:
        settings = load_settings(config, **({"redis_url": redis_url} if redis_url else {}))
        self._attachment: Attachment | None = None
        if settings.redis_url:
            self._url = settings.redis_url
        else:
            self._attachment = attach(settings, config, self._role)
            self._url = self._attachment.redis_url
        self._settings = settings.model_copy(update={"redis_url": self._url})
        self._redis = connect(self._url, retries=4)
        self._app = FleetApp(lambda: self._settings, results=False)
        self._holds: set[Hold] = set()
        self._closed = False
        self._link = Link(self._redis, settings.result_url, self._redis_errors, self._is_gone)
        self.voices = Voices(self._app, self._redis, self._redis_errors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Jobs that were accepted stay accepted. An embedded fleet stops when its last user has closed."""
        for hold in list(self._holds):
            hold.release()
        self._closed = True
        self._redis.close()
        self._app.close()
        if self._attachment:
            self._attachment.close()

    @_takes(TranscribeRequest)
    def transcribe(self, /, audio: Audio, **fields: Any) -> Job[Transcript]:
        """Transcribe a path, a URL, bytes or a binary file. The audio is copied, so it may go once this returns."""
        return self._submit(TranscribeRequest, audio=audio, **fields)

    @_takes(AlignRequest)
    def align(self, /, audio: Audio, text: str, **fields: Any) -> Job[Transcript]:
        """Time each word of a text against its recording."""
        return self._submit(AlignRequest, audio=audio, text=text, **fields)

    @_takes(DiarizeRequest)
    def diarize(self, /, audio: Audio, **fields: Any) -> Job[Diarization]:
        """Find who spoke when. A speaker who is one of the enrolled `voices` gets that name."""
        return self._submit(DiarizeRequest, audio=audio, **fields)

    @_takes(SpeakRequest)
    def speak(self, /, text: str, **fields: Any) -> Job[Speech]:
        """Speak a text. With no `unit`, a built-in voice goes to its own unit and an enrolled one to `clone`."""
        return self._submit(SpeakRequest, text=text, **fields)

    @_takes(GenerateRequest)
    def generate(self, /, prompt: str, **fields: Any) -> Job[Generation]:
        """Have a chat model answer a prompt. It is greedy unless `temperature` is set."""
        return self._submit(GenerateRequest, prompt=prompt, **fields)

    @_takes(CallRequest)
    def call(self, /, unit: str, payload: Any = None, **fields: Any) -> Job[CallResult]:
        """Call a `function` unit with a JSON payload."""
        return self._submit(CallRequest, unit=unit, payload=payload, **fields)

    def batch(
        self,
        source: str | os.PathLike[str],
        out: str | os.PathLike[str],
        *,
        formats: Sequence[str] | None = None,
        redo: bool = False,
        priority: Priority = "low",
        in_flight: int = 128,
        max_line_chars: int = 42,
        max_lines: int = 2,
        progress: Callable[[BatchStatus], object] | None = None,
        **fields: Any,
    ) -> BatchStatus:
        """Run a job for each file of a folder or S3 prefix, or each row of a manifest, and write the results in `out`.

        `fields` are request fields for every row. Called again, it does only what is left.
        """
        # Only now, since SQLite and the rest would slow every other command's start.
        from speechfleet.client.batch.run import Batch
        from speechfleet.client.batch.writing import OutputWriter

        if "://" in os.fspath(out):
            raise FleetError(
                "invalid_request", "A batch's outputs go to a folder on this machine, not to a URL."
            )
        if min(max_line_chars, max_lines) < 0:
            raise FleetError("invalid_request", "max_line_chars and max_lines can't be negative.")
        formats = OutputWriter.checked(formats or fields.pop("format", None))
        writer = OutputWriter(Path(out).resolve(), formats, max_line_chars, max_lines)
        batch = Batch(os.fspath(source), writer, fields, priority, in_flight, redo)
        return batch.run(self._link, self._settings, self._with_voices, self._send, progress)

    def job(self, id: str) -> Job[Any]:
        """The job with this id. Raises UnknownJob if there is none."""
        job: Job[Any] = Job(id.encode(errors="backslashreplace").decode(), self._link)
        job.state  # noqa: B018
        return job

    def jobs(self, *, state: State | None = None, unit: str | None = None, limit: int = 100) -> list[JobInfo]:
        """The newest jobs, without their results."""
        if state not in (None, *get_args(State)):
            raise FleetError(
                "invalid_request", f"state must be one of {', '.join(get_args(State))}, not {state!r}."
            )
        if not (isinstance(limit, int) and 1 <= limit <= MAX_LISTED_JOBS):
            raise FleetError("invalid_request", f"limit must be from 1 to {MAX_LISTED_JOBS:,}.")
        with self._redis_errors():
            found = list_jobs(self._redis, state, unit and unit.encode(errors="replace").decode(), limit)
            if unit is not None and not found:
                read_config(self._redis, self._settings).find(unit)
            return found

    def status(self) -> FleetStatus:
        with self._redis_errors():
            fleet_config = read_config(self._redis, self._settings)
            units = sorted(fleet_config.units)
            return FleetStatus(
                queues=count_waiting(self._redis, units),
                workers=[worker.status() for worker in Presence(self._redis).workers()],
                beat=Presence(self._redis).beat_is_alive(),
                holds=sorted(find_unit(unit, units) or unit for unit in held_units(self._redis)),
                admission=admission_status(AdmissionQueue(self._redis), fleet_config.admission),
            )

    def hold(self, unit: str) -> Hold:
        """Keep a copy of a unit warm, loading one if there is none, until the hold is released."""
        with self._redis_errors():
            name = read_config(self._redis, self._settings).find(unit)
            hold = Hold(self._redis, name, self._holds.discard)
            self._holds.add(hold)
            send_sweep(self._app, self._redis)
        return hold

    def evict(
        self,
        unit: str | None = None,
        *,
        worker: str | None = None,
        hold: float = 0,
        timeout: float | None = None,
    ) -> list[str]:
        """Unload a unit, or all, and give the names that went once their memory is free.

        It waits for running jobs. The workers then load nothing for `hold` seconds.
        """
        return sorted({name for _, units in self._evict(unit, worker, hold, timeout) for name in units})

    def _cancel_all(self, unit: str | None) -> int:
        with self._redis_errors():
            fleet_config = read_config(self._redis, self._settings)
            if unit is None:
                return cancel_all(self._redis, None, fleet_config.units)
            # A unit that has left the settings may still have jobs.
            is_name = re.fullmatch(UNIT_NAME, unit)
            count = cancel_all(self._redis, find_unit(unit, fleet_config.units) or unit, ()) if is_name else 0
            if not count:
                fleet_config.find(unit)
            return count

    def _evict(
        self, unit: str | None, worker: str | None, hold: float, timeout: float | None
    ) -> list[tuple[str, list[str]]]:
        if not 0 <= hold <= MAX_HOLD_SECONDS:
            raise FleetError("invalid_request", f"hold must be from 0 to {MAX_HOLD_SECONDS:,} seconds.")
        with self._redis_errors():
            workers = Presence(self._redis).workers()
            if worker is not None:
                names = [each.identity.name for each in workers]
                workers = [each for each in workers if worker in (each.identity.name, each.identity.hostname)]
                if not workers:
                    raise FleetError(
                        "unknown_worker", f"No worker {worker!r} is running{suggest(worker, names)}"
                    )
            if unit is not None:
                unit = read_config(self._redis, self._settings).find(unit)
                workers = [each for each in workers if find_unit(unit, each.identity.units)]
            return evict_units(self._app, self._redis, workers, unit, hold, timeout)

    def _submit(self, kind: type[Request], /, **arguments: Any) -> Job[Any]:
        return finish(self._redis, self._submission(kind, *split_arguments(kind, arguments)))

    def _submission(
        self, kind: type[Request], fields: Mapping[str, Any], options: Options, audio: Audio | None
    ) -> Operation[Job[Any]]:
        with _refusing():
            return (yield from self._send(kind.parse(fields), options, audio))

    def _send(self, request: Request, options: Options, audio: Audio | None) -> Operation[Job[Any]]:
        with self._redis_errors():
            job_id = yield from submit(
                self._redis, self._settings, self._with_voices(request), options, audio
            )
        return Job(job_id, self._link)

    def _with_voices(self, request: Request) -> Request:
        """Check the voices that a request names. A speech request's voice may decide its unit."""
        if isinstance(request, SpeakRequest):
            with self._redis_errors():
                return request.model_copy(update={"unit": self.voices._unit_for(request)})
        for name in request.voices if isinstance(request, SpeakersRequest) else ():
            with self._redis_errors():
                self.voices._enrolled(name)
        return request

    @contextmanager
    def _redis_errors(self) -> Iterator[None]:
        if self._closed:
            raise FleetUnreachable(
                "unreachable", "This Fleet is closed. Read results before leaving its block."
            )
        try:
            with redis_errors(self._url):
                yield
        except FleetUnreachable as error:
            if self._attachment and (failure := self._attachment.failure()):
                raise failure from error
            raise

    def _is_gone(self) -> bool:
        return self._closed or bool(self._attachment and self._attachment.failure())


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (FleetUnreachable, JobRefused):
        raise
    except FleetError as error:
        raise JobRefused(error.code, error.message) from None
