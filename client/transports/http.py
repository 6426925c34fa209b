"""The way through a gateway, for a client that reaches neither Redis nor storage."""

import io
import json
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import date
from typing import IO, Any
from urllib.parse import quote

from speechfleet.client.audio import open_audio, reference_counter
from speechfleet.client.options import Options
from speechfleet.client.transports.base import (
    OUTAGE_SECONDS,
    Reply,
    Submission,
    Transport,
    holds_back_others,
    unknown_job,
)
from speechfleet.client.transports.connection import Connection
from speechfleet.contract.errors import FleetError, UnknownJob, WaitTimeout
from speechfleet.contract.limits import MAX_GLANCED_JOBS, MAX_WAIT_SECONDS
from speechfleet.contract.requests import Request
from speechfleet.contract.results import Speech
from speechfleet.contract.settings import AdmissionSettings, Settings
from speechfleet.contract.speech import Sentence
from speechfleet.contract.status import ENDED, ClientConfig, FleetStatus, JobInfo, State, Usage
from speechfleet.contract.voices import VoiceInfo
from speechfleet.store.files.transfer import copy_audio, input_errors
from speechfleet.store.fleet.config import FleetConfig
from speechfleet.store.jobs.output_log import LogPage, LogReader
from speechfleet.store.jobs.records import JobOutcome
from speechfleet.store.redis.waits import Operation, Wait

#: How long a new job or voice is sent again, which is enough for a gateway to restart.
_SENDING_SECONDS = 60
#: The gateway answers within this if it isn't told how long to wait: for admission, or for the check of a voice.
_USUAL_SECONDS = 120
#: Each job of a group takes a request. After this long, the caller gets the replies so far.
_GROUP_SECONDS = 0.25


class HttpTransport(Transport):
    peer = "the gateway"

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        assert settings.gateway_url
        self._settings, self._owner = settings, list[str | None]()
        self._connection = Connection(settings.gateway_url, settings.api_key, self.check_open)

    def close(self) -> None:
        super().close()
        self._connection.close()

    def block(self, wait: Wait) -> None:
        self._connection.block(wait)

    async def wait(self, wait: Wait) -> None:
        await self._connection.wait(wait)

    async def close_waits(self) -> None:
        await self._connection.close_waits()

    def config(self) -> ClientConfig:
        config = ClientConfig.model_validate(self._call("GET", "/v1/config"))
        self._owner = [config.key]
        return config

    def owner(self) -> str | None:
        return self._owner[0] if self._owner else self.config().key

    def fleet_config(self) -> FleetConfig:
        return FleetConfig(self.config().units, "", True, AdmissionSettings())

    def input_roots(self) -> Sequence[str]:
        return self.config().input_roots

    def check(self, request: Request) -> None:
        self._call("POST", "/v1/jobs/check", content=_job_json(request, {}))

    def submit(self, request: Request, options: Options, audio: Any) -> Operation[str]:
        options.check()
        if options.link or options.link_error:
            message = (
                "link and link_error are Celery's, and can't be sent through a gateway. They need redis_url."
            )
            raise FleetError("invalid_request", message)
        is_lost_for_good, options = (
            not options.can_be_found_again,
            replace(options, nonce=options.nonce or _nonce()),
        )
        own, timeout = self._settings.admission, options.admission_timeout
        timeout = (
            own.timeout_seconds if timeout is None and "timeout_seconds" in own.model_fields_set else timeout
        )
        timeout = timeout and min(timeout, MAX_WAIT_SECONDS)
        fields = {
            # Unnamed, it is lowered to what the key may have.
            "priority": None if options.priority == "normal" else options.priority,
            "idempotency_key": options.idempotency_key,
            "admission_timeout": timeout,
            "nonce": options.nonce,
            "audio": audio if options.in_place else None,
        }
        text = _job_json(request, fields)
        sending: dict[str, Any] = {
            "seconds": _USUAL_SECONDS + (timeout or 0),
            "patience": _SENDING_SECONDS,
        }
        try:
            if options.in_place or "audio" not in type(request).model_fields:
                response = yield from self._connection.request("POST", "/v1/jobs", content=text, **sending)
                return str(response.json()["id"])
            with open_audio(audio) as (file, name), _from_the_start(file, name) as whole, input_errors(name):
                files = {"json": (None, text), "file": (_plain(name), whole)}
                return str(self._call("POST", "/v1/jobs", files=files, **sending)["id"])
        except (GeneratorExit, KeyboardInterrupt):
            if is_lost_for_good:
                with suppress(FleetError):
                    self._call("POST", f"{_path(options.job_id(self.owner()))}/cancel", patience=0)
            raise

    def submit_many(self, group: Sequence[Submission]) -> Operation[list[Reply]]:
        replies, deadline = list[Reply](), time.monotonic() + _GROUP_SECONDS
        for each in group:
            options = replace(each.options, admission_timeout=0) if replies else each.options
            try:
                replies.append((yield from self.submit(each.request, options, each.audio)))
            except FleetError as error:
                replies.append(error)
                if holds_back_others(error):
                    break
            if time.monotonic() > deadline:
                break
        return replies

    def find(self, text: str) -> str:
        return str(self._call("GET", _path(text), params={"result": False})["id"])

    def info(self, job_id: str) -> JobInfo:
        return JobInfo.model_validate(self._call("GET", _path(job_id)))

    def task(self, job_id: str) -> str:
        return str(self._call("GET", _path(job_id), params={"result": False})["task"])

    def glance(self, job_ids: Sequence[str]) -> Sequence[tuple[State | None, float]]:
        return [
            (each["state"], each["progress"])
            for first in range(0, len(job_ids), MAX_GLANCED_JOBS)
            for each in self._call(
                "GET", "/v1/progress", params={"id": job_ids[first : first + MAX_GLANCED_JOBS]}
            )["jobs"]
        ]

    def outcomes(self, job_ids: Sequence[str]) -> Sequence[JobOutcome | None]:
        try:
            info = self.info(job_ids[0])
        except UnknownJob:
            return [None]
        return [JobOutcome(info.task, info.state, info.result, info.error)]

    def await_end(self, job_id: str, log: LogReader, seconds: float) -> Operation[JobInfo | State]:
        response = yield from self._wait_for(_path(job_id), seconds)
        info = JobInfo.model_validate(response.json())
        return info if info.state in ENDED else info.state

    def read_log(self, job_id: str, after: str, seconds: float) -> Operation[LogPage]:
        response = yield from self._wait_for(f"{_path(job_id)}/log", seconds, after=after)
        return LogPage.model_validate(response.json())

    def read_sentence(self, job_id: str, sentence: Sentence) -> bytes:
        path = f"{_path(job_id)}/sentences/{sentence.url.rpartition('/')[2]}"
        return b"".join(self._connection.download(path, 0, sentence.bytes, OUTAGE_SECONDS))

    def read_audio(self, job_id: str, speech: Speech, start: int = 0) -> Iterator[bytes]:
        return self._connection.download(f"{_path(job_id)}/audio", start, speech.bytes, OUTAGE_SECONDS)

    def cancel(self, job_id: str) -> bool:
        repeats: list[bool] = []
        reply = self._call("POST", f"{_path(job_id)}/cancel", on_repeat=lambda: repeats.append(True))
        return bool(reply["cancelled"] or (repeats and reply["state"] == "cancelled"))

    def retry(self, job_id: str, nonce: str) -> None:
        self._call("POST", f"{_path(job_id)}/retry", params={"nonce": nonce})

    def delete(self, job_id: str) -> None:
        self._remove(_path(job_id), "unknown_job", erase=True)

    def cancel_all(self, unit: str | None) -> int:
        return int(
            self._call("POST", "/v1/jobs/cancel", params=_given(unit=unit), seconds=_USUAL_SECONDS)[
                "cancelled"
            ]
        )

    def list_jobs(self, state: State | None, unit: str | None, limit: int) -> list[JobInfo]:
        found = self._call("GET", "/v1/jobs", params=_given(state=state, unit=unit, limit=limit))
        return list(map(JobInfo.model_validate, found["jobs"]))

    def status(self) -> FleetStatus:
        return FleetStatus.model_validate(self._call("GET", "/v1/status"), extra="ignore")

    def usage(self, since: date | None, until: date | None) -> list[Usage]:
        return list(
            map(
                Usage.model_validate,
                self._call("GET", "/v1/usage", params=_given(since=since, until=until))["usage"],
            )
        )

    def renew_hold(self, unit: str, token: str, *, is_new: bool) -> str:
        return str(
            self._call("PUT", f"/v1/holds/{token}", params=_given(unit=unit, new=is_new), patience=2)["unit"]
        )

    def end_hold(self, unit: str, token: str) -> None:
        self._call("DELETE", f"/v1/holds/{token}", params={"unit": unit}, patience=0)

    def evict(
        self, unit: str | None, worker: str | None, hold: float, timeout: float | None
    ) -> list[tuple[str, list[str]]]:
        seconds = max(0, min(MAX_WAIT_SECONDS, MAX_WAIT_SECONDS if timeout is None else timeout))
        asked = json.dumps({"unit": unit, "worker": worker, "hold": hold, "timeout": seconds})
        try:
            reply = self._call(
                "POST", "/model/unload", content=asked, params={"by_worker": True}, seconds=seconds
            )
        except WaitTimeout:
            if timeout is not None and timeout <= seconds:
                raise
            return self.evict(unit, worker, hold, timeout and timeout - seconds)
        return [(each["name"], each["evicted"]) for each in reply["workers"]]

    def list_voices(self) -> list[VoiceInfo]:
        return list(
            map(
                VoiceInfo.model_validate,
                self._call("GET", "/v1/audio/voices", params={"details": True})["voices"],
            )
        )

    def add_voice(self, name: str, file: IO[bytes], shown: str, nonce: str) -> VoiceInfo:
        copy_audio(file, shown, reference_counter(shown), (whole := io.BytesIO()).write)
        form: dict[str, Any] = {
            "data": {"name": name, "nonce": nonce},
            "files": {"file": (_plain(shown), whole)},
        }
        reply = self._call(
            "POST", "/v1/audio/voices", seconds=_USUAL_SECONDS, patience=_SENDING_SECONDS, **form
        )
        return VoiceInfo.model_validate(reply)

    def remove_voice(self, name: str) -> None:
        self._remove(f"/v1/audio/voices/{_step(name)}", "unknown_voice")

    def export_voice(self, name: str) -> bytes:
        return self.finish(self._connection.request("GET", f"/v1/audio/voices/{_step(name)}")).content

    def _call(self, method: str, path: str, **options: Any) -> Any:
        return self.finish(self._connection.request(method, path, **options)).json()

    def _wait_for(self, path: str, seconds: float, **params: str) -> Operation[Any]:
        """With no patience of its own, since its caller has a deadline."""
        return self._connection.request(
            "GET", path, params={"wait": round(seconds, 3), **params}, seconds=seconds, patience=0
        )

    def _remove(self, path: str, absent: str, **params: bool) -> None:
        """If a request's answer was lost, the next one finds nothing, with the code `absent`."""
        repeats: list[bool] = []
        try:
            self._call("DELETE", path, params=params, on_repeat=lambda: repeats.append(True))
        except FleetError as error:
            if not (repeats and error.code == absent):
                raise


def _nonce() -> str:
    return str(uuid.uuid4())


def _step(text: str) -> str:
    """As one step of a path, which nothing on the way takes for `.` or `..`."""
    return quote(text, safe="").replace(".", "%2E")


def _path(job_id: str) -> str:
    if not job_id or "/" in job_id:  # No route can name it.
        raise unknown_job(job_id)
    return f"/v1/jobs/{_step(job_id)}"


def _plain(name: str) -> str:
    return name.encode(errors="replace").decode() or "audio"


def _given(**params: object) -> dict[str, str]:
    return {
        name: _plain(str(value)) if value != "" else "" for name, value in params.items() if value is not None
    }


def _job_json(request: Request, options: Mapping[str, Any]) -> bytes:
    fields = request.model_dump(exclude_defaults=True, exclude={"audio"}) | {"task": request.task}
    fields |= {name: value for name, value in options.items() if value is not None}
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode(errors="surrogatepass")


@contextmanager
def _from_the_start(file: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    """A file that can be sent again, whole. A pipe or a download is first copied to a temporary one."""
    if isinstance(file, io.BufferedReader | io.FileIO | io.BytesIO) and file.seekable() and file.tell() == 0:
        yield file
        return
    with tempfile.TemporaryFile() as copy:
        with input_errors(name):
            copy_audio(file, name, copy.write)
            copy.flush()
        yield copy
