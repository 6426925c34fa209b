"""The client: sending jobs, looking them up, and managing the workers' units.

Every job method, such as `transcribe`, takes the same way:

1. `Fleet._submit` splits the arguments into request fields, job options and audio (`options.py`).
2. The request's class in `contract/requests.py` validates the fields.
3. The transport sends the job. `transports/direct.py` hands it to `transports/submitting.py`, which stores the audio
   and passes admission. `transports/http.py` posts it to a gateway, which does the same.
4. The `Job` that is returned waits for the result through the same transport (`job.py`).

Request fields pass through as keywords, so a field that is added to a request class needs no change in this package.
"""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any, Self, TypeVar, get_args

from speechfleet.client.audio import Audio
from speechfleet.client.embedded.membership import Role
from speechfleet.client.hold import Hold
from speechfleet.client.job import Job
from speechfleet.client.options import PUBLIC_OPTION_DEFAULTS, SubmitOptions, split_arguments
from speechfleet.client.transports.base import Transport
from speechfleet.client.transports.direct import DirectTransport
from speechfleet.client.voices import Voices
from speechfleet.contract.errors import FleetError, FleetUnreachable, JobRefused, SettingsError
from speechfleet.contract.limits import MAX_HOLD_SECONDS, MAX_LISTED_JOBS
from speechfleet.contract.requests import (
    AlignRequest,
    CallRequest,
    DiarizeRequest,
    GenerateRequest,
    Priority,
    Request,
    SpeakRequest,
    TranscribeRequest,
)
from speechfleet.contract.results import CallResult, Diarization, Generation, Speech, Transcript
from speechfleet.contract.status import BatchStatus, FleetStatus, JobInfo, State, Usage
from speechfleet.host.settings_loader import load_settings
from speechfleet.store.redis.waits import Operation

Method = TypeVar("Method", bound=Callable[..., Any])


def _with_keywords_of(request_type: type[Request]) -> Callable[[Method], Method]:
    """Show the request's fields and the job's options in the method's signature, for `help` and `inspect`."""

    def describe(method: Method) -> Method:
        signature = inspect.signature(method)
        *named, var_keyword = signature.parameters.values()
        defaults = {
            name: field.default for name, field in request_type.model_fields.items()
        } | PUBLIC_OPTION_DEFAULTS
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, default in defaults.items()
            if name not in signature.parameters
        ]
        vars(method)["__signature__"] = signature.replace(parameters=[*named, *keywords, var_keyword])
        return method

    return describe


class Fleet:
    """A connection to a fleet, safe to share between threads.

    With a `gateway_url`, the client goes through that gateway. With neither that nor a `redis_url`, here or in the
    settings, the client joins the embedded fleet, and starts it if need be.
    """

    _role: Role = "jobs"

    def __init__(
        self,
        redis_url: str | None = None,
        *,
        gateway_url: str | None = None,
        api_key: str | None = None,
        config: str | os.PathLike[str] | None = None,
    ) -> None:
        if redis_url and gateway_url:
            raise SettingsError("invalid_settings", "Give either redis_url or gateway_url.")
        given = {"redis_url": redis_url, "gateway_url": gateway_url, "api_key": api_key}
        settings = load_settings(config, **{name: value for name, value in given.items() if value})
        if settings.gateway_url and not redis_url:
            from speechfleet.client.transports.http import HttpTransport

            self._use_transport(HttpTransport(settings))
        elif api_key:
            raise SettingsError("invalid_settings", "api_key is for a gateway, so it needs gateway_url.")
        else:
            self._use_transport(DirectTransport(settings, config, self._role))

    def _use_transport(self, transport: Transport) -> None:
        self._transport = transport
        self.voices = Voices(transport)
        self._holds: set[Hold] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnect without cancelling any job. An embedded fleet stops when its last user has closed."""
        for hold in list(self._holds):
            hold.release()
        self._transport.close()

    @_with_keywords_of(TranscribeRequest)
    def transcribe(self, /, audio: Audio, **fields: Any) -> Job[Transcript]:
        """Transcribe a path, a URL, bytes or a binary file. The audio is copied, so it can be deleted afterwards."""
        return self._submit(TranscribeRequest, audio=audio, **fields)

    @_with_keywords_of(AlignRequest)
    def align(self, /, audio: Audio, text: str, **fields: Any) -> Job[Transcript]:
        """Time each word of a text against its recording."""
        return self._submit(AlignRequest, audio=audio, text=text, **fields)

    @_with_keywords_of(DiarizeRequest)
    def diarize(self, /, audio: Audio, **fields: Any) -> Job[Diarization]:
        """Find who spoke when. A speaker who is one of the enrolled `voices` gets that name."""
        return self._submit(DiarizeRequest, audio=audio, **fields)

    @_with_keywords_of(SpeakRequest)
    def speak(self, /, text: str, **fields: Any) -> Job[Speech]:
        """Speak a text. With no `unit`, a built-in voice uses the unit that has it, and an enrolled one `clone`."""
        return self._submit(SpeakRequest, text=text, **fields)

    @_with_keywords_of(GenerateRequest)
    def generate(self, /, prompt: str | None = None, **fields: Any) -> Job[Generation]:
        """Have a chat model answer a prompt, or `messages`. Decoding is greedy unless `temperature` is set."""
        return self._submit(GenerateRequest, prompt=prompt, **fields)

    @_with_keywords_of(CallRequest)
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
        in_flight: int | None = None,
        max_line_chars: int = 42,
        max_lines: int = 2,
        speaker_labels: bool = True,
        progress: Callable[[BatchStatus], object] | None = None,
        **fields: Any,
    ) -> BatchStatus:
        """Run a job for each file of a folder or S3 prefix, or each row of a manifest, and write the results in `out`.

        `fields` are request fields for every row. A second call does only what is left. With no `in_flight`, the
        number of jobs in flight adapts to the fleet's throughput.
        """
        # Imported here because the batch package and SQLite would slow the start of every other command.
        from speechfleet.client.batch.run import BatchRun
        from speechfleet.client.batch.writing import BatchWriter, check_formats

        if "://" in os.fspath(out):
            raise FleetError(
                "invalid_request", "A batch's outputs go to a folder on this machine, not to a URL."
            )
        if min(max_line_chars, max_lines) < 0:
            raise FleetError("invalid_request", "max_line_chars and max_lines can't be negative.")
        formats = check_formats(formats or fields.pop("format", None))
        writer = BatchWriter(Path(out).resolve(), formats, max_line_chars, max_lines, speaker_labels)
        batch = BatchRun(os.fspath(source), writer, fields, priority, in_flight, redo)
        return batch.run(self._transport, progress)

    def job(self, id: str) -> Job[Any]:
        """The job with this id, or the only one whose id starts with it. Raises UnknownJob if there is none."""
        # An id from the command line may not be valid UTF-8.
        valid_id = id.encode(errors="backslashreplace").decode()
        return Job(self._transport.find(valid_id), self._transport)

    def jobs(self, *, state: State | None = None, unit: str | None = None, limit: int = 100) -> list[JobInfo]:
        """The newest jobs, without their results."""
        check_listing(state, limit)
        if unit:
            unit = unit.encode(errors="replace").decode()
        return self._transport.list_jobs(state, unit, limit)

    def status(self) -> FleetStatus:
        return self._transport.status()

    def usage(self, *, since: date | None = None, until: date | None = None) -> list[Usage]:
        """Usage by API key, unit and day, oldest first. Both dates are inclusive. A named key sees only its own."""
        if not all(day is None or type(day) is date for day in (since, until)):
            raise FleetError("invalid_request", "since and until must be a datetime.date each.")
        return self._transport.usage(since, until)

    def hold(self, unit: str) -> Hold:
        """Keep a copy of a unit warm, loading one if there is none, until the hold is released."""
        hold = Hold(self._transport, unit, self._holds.discard)
        self._holds.add(hold)
        return hold

    def evict(
        self,
        unit: str | None = None,
        *,
        worker: str | None = None,
        hold: float = 0,
        timeout: float | None = None,
    ) -> list[str]:
        """Unload one unit or all, and return the evicted units' names once their memory is free.

        Running jobs finish first. The workers then load nothing for `hold` seconds.
        """
        evicted = self._evict_by_worker(unit, worker, hold, timeout)
        return sorted(set().union(*(units for _, units in evicted)))

    def _evict_by_worker(
        self, unit: str | None, worker: str | None, hold: float, timeout: float | None
    ) -> list[tuple[str, list[str]]]:
        if not 0 <= hold <= MAX_HOLD_SECONDS:
            raise FleetError("invalid_request", f"hold must be from 0 to {MAX_HOLD_SECONDS:,} seconds.")
        return self._transport.evict(unit, worker, hold, timeout)

    def _submit(self, request_type: type[Request], /, **arguments: Any) -> Job[Any]:
        fields, options, audio = split_arguments(request_type, arguments)
        return self._transport.finish(self._submit_operation(request_type, fields, options, audio))

    def _submit_operation(
        self,
        request_type: type[Request],
        fields: Mapping[str, Any],
        options: SubmitOptions,
        audio: Audio | None,
    ) -> Operation[Job[Any]]:
        """Validate and send a job. The generator serves both `Fleet` and `AsyncFleet`, which wait differently."""
        with _as_job_refused():
            request = request_type.parse(fields)
            job_id = yield from self._transport.submit(request, options, audio)
        return Job(job_id, self._transport, request_type.task)


def check_listing(state: State | None, limit: int) -> None:
    if state not in (None, *get_args(State)):
        raise FleetError(
            "invalid_request", f"state must be one of {', '.join(get_args(State))}, not {state!r}."
        )
    if not (isinstance(limit, int) and 1 <= limit <= MAX_LISTED_JOBS):
        raise FleetError("invalid_request", f"limit must be from 1 to {MAX_LISTED_JOBS:,}.")


@contextmanager
def _as_job_refused() -> Iterator[None]:
    try:
        yield
    except (FleetUnreachable, JobRefused):
        raise
    except FleetError as error:
        raise JobRefused(error.code, error.message) from None
