"""The transport that goes through a gateway, for a client that can reach neither Redis nor storage."""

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

from speechfleet.client.audio import open_audio, reference_size_guard
from speechfleet.client.options import SubmitOptions
from speechfleet.client.transports.base import (
    MAX_OUTAGE_SECONDS,
    Submission,
    SubmitReply,
    Transport,
    blocks_later_jobs,
    producer_admission_timeout,
    unknown_job,
)
from speechfleet.client.transports.connection import GatewayConnection
from speechfleet.contract.edits import Edit
from speechfleet.contract.errors import FleetError, UnknownJob, WaitTimeout
from speechfleet.contract.limits import MAX_POLLED_JOBS, MAX_WAIT_SECONDS
from speechfleet.contract.requests import Request
from speechfleet.contract.results import StoredAudio
from speechfleet.contract.settings import AdmissionSettings, Settings
from speechfleet.contract.speech import Sentence
from speechfleet.contract.status import ENDED, ClientConfig, FleetStatus, JobInfo, State, Usage
from speechfleet.contract.voices import VoiceInfo
from speechfleet.store.files.transfer import copy_audio, input_errors
from speechfleet.store.fleet.config import FleetConfig
from speechfleet.store.jobs.output_log import LogPage, LogReader
from speechfleet.store.jobs.records import JobOutcome
from speechfleet.store.redis.waits import Operation, Wait

#: How long the upload of a new job or voice is retried, which is enough for a gateway to restart.
_SUBMIT_RETRY_SECONDS = 60
#: The time allowed for a request that the gateway may keep waiting, as for admission or the check of a voice.
_SLOW_RESPONSE_SECONDS = 120
#: Over HTTP each job of a group is one request. After this long, `submit_many` returns the replies so far.
_MAX_GROUP_SECONDS = 0.25


class HttpTransport(Transport):
    peer = "the gateway"

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        assert settings.gateway_url
        self._settings = settings
        self._last_config: ClientConfig | None = None
        self._connection = GatewayConnection(settings.gateway_url, settings.api_key, self.check_open)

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
        self._last_config = ClientConfig.model_validate(self._call("GET", "/v1/config"))
        return self._last_config

    def owner(self) -> str | None:
        return (self._last_config or self.config()).key

    def fleet_config(self) -> FleetConfig:
        return FleetConfig(self.config().units, "", True, AdmissionSettings())

    def input_roots(self) -> Sequence[str]:
        return self.config().input_roots

    def check(self, request: Request) -> None:
        self._call("POST", "/v1/jobs/check", content=_job_json(request, {}))

    def submit(self, request: Request, options: SubmitOptions, audio: Any) -> Operation[str]:
        options.check()
        if options.link or options.link_error:
            message = (
                "link and link_error are Celery's, and can't be sent through a gateway. They need redis_url."
            )
            raise FleetError("invalid_request", message)
        # Without its own idempotency key or nonce, an interrupted caller could never find the job, so it is cancelled.
        cancel_if_interrupted = not options.is_idempotent
        options = replace(options, nonce=options.nonce or str(uuid.uuid4()))
        timeout = producer_admission_timeout(options, self._settings)
        if timeout:
            timeout = min(timeout, MAX_WAIT_SECONDS)
        fields = {
            # The default priority is left out, so that the gateway can lower it to the highest that the key allows.
            "priority": None if options.priority == "normal" else options.priority,
            "idempotency_key": options.idempotency_key,
            "admission_timeout": timeout,
            "nonce": options.nonce,
            "audio": audio if options.in_place else None,
        }
        text = _job_json(request, fields)
        sending: dict[str, Any] = {
            "seconds": _SLOW_RESPONSE_SECONDS + (timeout or 0),
            "retry_seconds": _SUBMIT_RETRY_SECONDS,
        }
        try:
            if options.in_place or "audio" not in type(request).model_fields:
                response = yield from self._connection.request("POST", "/v1/jobs", content=text, **sending)
                return str(response.json()["id"])
            with open_audio(audio) as (file, name), _resendable(file, name) as upload, input_errors(name):
                files = {"json": (None, text), "file": (_valid_utf8(name) or "audio", upload)}
                return str(self._call("POST", "/v1/jobs", files=files, **sending)["id"])
        except (GeneratorExit, KeyboardInterrupt):
            if cancel_if_interrupted:
                with suppress(FleetError):
                    self._call("POST", f"{_job_path(options.job_id(self.owner()))}/cancel", retry_seconds=0)
            raise

    def submit_many(self, group: Sequence[Submission]) -> Operation[list[SubmitReply]]:
        replies: list[SubmitReply] = []
        deadline = time.monotonic() + _MAX_GROUP_SECONDS
        for each in group:
            options = replace(each.options, admission_timeout=0) if replies else each.options
            try:
                replies.append((yield from self.submit(each.request, options, each.audio)))
            except FleetError as error:
                replies.append(error)
                if blocks_later_jobs(error):
                    break
            if time.monotonic() > deadline:
                break
        return replies

    def find(self, id_prefix: str) -> str:
        return str(self._call("GET", _job_path(id_prefix), params={"result": False})["id"])

    def info(self, job_id: str) -> JobInfo:
        return JobInfo.model_validate(self._call("GET", _job_path(job_id)))

    def task(self, job_id: str) -> str:
        return str(self._call("GET", _job_path(job_id), params={"result": False})["task"])

    def read_states(self, job_ids: Sequence[str]) -> Sequence[tuple[State | None, float]]:
        states = []
        for first in range(0, len(job_ids), MAX_POLLED_JOBS):
            reply = self._call("GET", "/v1/progress", params={"id": job_ids[first : first + MAX_POLLED_JOBS]})
            states += [(each["state"], each["progress"]) for each in reply["jobs"]]
        return states

    def outcomes(self, job_ids: Sequence[str]) -> Sequence[JobOutcome | None]:
        try:
            info = self.info(job_ids[0])
        except UnknownJob:
            return [None]
        return [JobOutcome(info.task, info.state, info.result, info.error)]

    def await_end(self, job_id: str, log: LogReader, seconds: float) -> Operation[JobInfo | State]:
        response = yield from self._long_poll(_job_path(job_id), seconds)
        info = JobInfo.model_validate(response.json())
        return info if info.state in ENDED else info.state

    def read_log(self, job_id: str, after: str, seconds: float) -> Operation[LogPage]:
        response = yield from self._long_poll(f"{_job_path(job_id)}/log", seconds, after=after)
        return LogPage.model_validate(response.json())

    def read_sentence(self, job_id: str, sentence: Sentence) -> bytes:
        path = f"{_job_path(job_id)}/sentences/{sentence.url.rpartition('/')[2]}"
        return b"".join(self._connection.download(path, 0, sentence.bytes, MAX_OUTAGE_SECONDS))

    def read_audio(self, job_id: str, audio: StoredAudio, start: int = 0) -> Iterator[bytes]:
        return self._connection.download(f"{_job_path(job_id)}/audio", start, audio.bytes, MAX_OUTAGE_SECONDS)

    def cancel(self, job_id: str) -> bool:
        resends: list[bool] = []
        reply = self._call("POST", f"{_job_path(job_id)}/cancel", on_resend=lambda: resends.append(True))
        # If the first response was lost, the resent request finds the job already cancelled, which counts as success.
        return bool(reply["cancelled"] or (resends and reply["state"] == "cancelled"))

    def retry(self, job_id: str, nonce: str) -> None:
        self._call("POST", f"{_job_path(job_id)}/retry", params={"nonce": nonce})

    def edit(self, job_id: str, edit: Edit, nonce: str) -> tuple[JobInfo, list[str]]:
        reply = self._call(
            "POST",
            f"{_job_path(job_id)}/edit",
            params={"nonce": nonce},
            content=edit.model_dump_json(),
            seconds=_SLOW_RESPONSE_SECONDS,
        )
        return JobInfo.model_validate(reply), reply["unmatched"]

    def delete(self, job_id: str) -> None:
        self._remove(_job_path(job_id), "unknown_job", erase=True)

    def cancel_all(self, unit: str | None) -> int:
        reply = self._call(
            "POST", "/v1/jobs/cancel", params=_query(unit=unit), seconds=_SLOW_RESPONSE_SECONDS
        )
        return int(reply["cancelled"])

    def list_jobs(self, state: State | None, unit: str | None, limit: int) -> list[JobInfo]:
        found = self._call("GET", "/v1/jobs", params=_query(state=state, unit=unit, limit=limit))
        return list(map(JobInfo.model_validate, found["jobs"]))

    def status(self) -> FleetStatus:
        return FleetStatus.model_validate(self._call("GET", "/v1/status"), extra="ignore")

    def usage(self, since: date | None, until: date | None) -> list[Usage]:
        reply = self._call("GET", "/v1/usage", params=_query(since=since, until=until))
        return list(map(Usage.model_validate, reply["usage"]))

    def renew_hold(self, unit: str, token: str, *, is_new: bool) -> str:
        reply = self._call("PUT", f"/v1/holds/{token}", params=_query(unit=unit, new=is_new), retry_seconds=2)
        return str(reply["unit"])

    def end_hold(self, unit: str, token: str) -> None:
        self._call("DELETE", f"/v1/holds/{token}", params={"unit": unit}, retry_seconds=0)

    def evict(
        self, unit: str | None, worker: str | None, hold: float, timeout: float | None
    ) -> list[tuple[str, list[str]]]:
        # The gateway limits each request's wait, so a longer timeout takes several requests.
        seconds = MAX_WAIT_SECONDS if timeout is None else max(0, min(MAX_WAIT_SECONDS, timeout))
        asked = json.dumps({"unit": unit, "worker": worker, "hold": hold, "timeout": seconds})
        try:
            reply = self._call(
                "POST", "/model/unload", content=asked, params={"by_worker": True}, seconds=seconds
            )
        except WaitTimeout:
            if timeout is not None and timeout <= seconds:
                raise
            return self.evict(unit, worker, hold, None if timeout is None else timeout - seconds)
        return [(each["name"], each["evicted"]) for each in reply["workers"]]

    def list_voices(self) -> list[VoiceInfo]:
        reply = self._call("GET", "/v1/audio/voices", params={"details": True})
        return list(map(VoiceInfo.model_validate, reply["voices"]))

    def add_voice(self, name: str, file: IO[bytes], file_name: str, nonce: str) -> VoiceInfo:
        reference = io.BytesIO()
        copy_audio(file, file_name, reference_size_guard(file_name), reference.write)
        form: dict[str, Any] = {
            "data": {"name": name, "nonce": nonce},
            "files": {"file": (_valid_utf8(file_name) or "audio", reference)},
        }
        reply = self._call(
            "POST",
            "/v1/audio/voices",
            seconds=_SLOW_RESPONSE_SECONDS,
            retry_seconds=_SUBMIT_RETRY_SECONDS,
            **form,
        )
        return VoiceInfo.model_validate(reply)

    def remove_voice(self, name: str) -> None:
        self._remove(f"/v1/audio/voices/{_path_segment(name)}", "unknown_voice")

    def export_voice(self, name: str) -> bytes:
        return self.finish(self._connection.request("GET", f"/v1/audio/voices/{_path_segment(name)}")).content

    def _call(self, method: str, path: str, **options: Any) -> Any:
        return self.finish(self._connection.request(method, path, **options)).json()

    def _long_poll(self, path: str, seconds: float, **params: str) -> Operation[Any]:
        """A long poll is not retried here, since `Job` retries it within the caller's own deadline."""
        return self._connection.request(
            "GET", path, params={"wait": round(seconds, 3), **params}, seconds=seconds, retry_seconds=0
        )

    def _remove(self, path: str, absent_code: str, **params: bool) -> None:
        """Send a DELETE. If it had to be resent, an `absent_code` error means that the first attempt succeeded."""
        resends: list[bool] = []
        try:
            self._call("DELETE", path, params=params, on_resend=lambda: resends.append(True))
        except FleetError as error:
            if not (resends and error.code == absent_code):
                raise


def _path_segment(text: str) -> str:
    """Percent-encode text as one URL path segment. Dots are encoded too, so that `..` is not normalised away."""
    return quote(text, safe="").replace(".", "%2E")


def _job_path(job_id: str) -> str:
    if not job_id or "/" in job_id:  # No route of the gateway can match such an id.
        raise unknown_job(job_id)
    return f"/v1/jobs/{_path_segment(job_id)}"


def _valid_utf8(name: str) -> str:
    return name.encode(errors="replace").decode()


def _query(**params: object) -> dict[str, str]:
    return {name: _valid_utf8(str(value)) for name, value in params.items() if value is not None}


def _job_json(request: Request, options: Mapping[str, Any]) -> bytes:
    fields = request.model_dump(exclude_defaults=True, exclude={"audio"}) | {"task": request.task}
    fields |= {name: value for name, value in options.items() if value is not None}
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode(errors="surrogatepass")


@contextmanager
def _resendable(file: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    """Yields a file that can be rewound for a retry. A pipe or a download is first copied to a temporary file."""
    if isinstance(file, io.BufferedReader | io.FileIO | io.BytesIO) and file.seekable() and file.tell() == 0:
        yield file
        return
    with tempfile.TemporaryFile() as copy:
        with input_errors(name):
            copy_audio(file, name, copy.write)
            copy.flush()
        yield copy
