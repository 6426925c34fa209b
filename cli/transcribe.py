"""`transcribe`, `align` and `diarize`, which all send a job for each recording and write its result."""

import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from speechfleet.cli.fields import Arguments, request_fields
from speechfleet.cli.outputs import ResultWriter, output_stems
from speechfleet.cli.session import Session
from speechfleet.cli.speak import save_audio
from speechfleet.cli.terminal import (
    emit,
    exit_status,
    print_steps,
    print_warnings,
    read_input,
    say,
    usage_error,
)
from speechfleet.client import Job
from speechfleet.client.formats.rendering import extension
from speechfleet.client.options import AUDIO_PLACEHOLDER
from speechfleet.contract.errors import FleetBusy, FleetError, JobCancelled, JobFailed, JobRefused
from speechfleet.contract.requests import REQUESTS
from speechfleet.contract.results import Diarization, Transcript
from speechfleet.contract.urls import without_secrets

#: The limit on a command's open jobs. It is enough to keep many workers busy, and low enough that the first result
#: doesn't wait for every input's upload.
_MAX_IN_FLIGHT = 64
_REDACTED = "redacted.wav"
_RENDER_OPTIONS = ("max_line_chars", "max_lines", "speaker_labels")


def run_align(audio: str, text_file: Path, formats: Sequence[str], arguments: Arguments) -> int:
    if audio == str(text_file) == "-":
        raise usage_error("Only one of the audio and the text can come from stdin.")
    if out := arguments["out"]:
        for format in formats:
            (stem,) = output_stems([audio], out, [format])
            if os.path.realpath(f"{stem}{extension(format)}") == os.path.realpath(text_file):
                raise usage_error(f"The result would replace {text_file}. Use another --out.")
    return run_audio_jobs("align", [audio], formats, arguments, text=read_input(text_file))


def run_audio_jobs(
    task: str, audio: Sequence[str], formats: Sequence[str], arguments: Arguments, **extra_fields: Any
) -> int:
    """Send a job for each recording, and return the exit status. A file that fails doesn't stop the others."""
    request_type = REQUESTS[f"speechfleet.{task}"]
    fields = request_fields(request_type, arguments) | extra_fields
    request_type.parse({"audio": AUDIO_PLACEHOLDER, **fields})  # Fails before a fleet is started.
    out, detach = arguments["out"], arguments["detach"]
    if out and detach:
        raise usage_error("--detach prints ids and writes no files, so it can't go with --out.")
    if fields.get("redact_audio") and not (out or detach):
        raise usage_error("--redact-audio needs --out DIR, for the redacted copies.")
    if out and fields["then"]:
        formats = [*formats, "json"]  # No other format holds the results of the job's steps.
    render_options = {name: arguments[name] for name in _RENDER_OPTIONS if name in arguments}
    writer = ResultWriter(list(map(str, formats)), out, **render_options)
    inputs = _without_duplicates(audio)
    stems = writer.plan(inputs)
    if out and fields.get("redact_audio"):
        # A copy must replace no input either.
        stems = output_stems(inputs, out, [*writer.formats, _REDACTED])
    with Session.for_jobs(detach=detach) as session:
        send = partial(getattr(session, task), priority=arguments["priority"].value, **fields)
        pending = _PendingResults(session, writer, titled=len(inputs) > 1)
        any_refused = False
        for location, stem in zip(inputs, stems, strict=True):
            try:
                job = _submit(send, location, pending)
            except JobRefused as error:
                # A usage error or a forbidden priority would recur for every other file, so it ends the command.
                if exit_status(error) != 1 or getattr(error, "quota", None) == "max_priority":
                    raise
                say(f"Error: {error}")
                any_refused = True
                continue
            if detach:
                emit(f"{job.id}\n")
            else:
                pending.add(job, without_secrets(location), stem)
        while pending.jobs:
            pending.write_oldest()
    return 1 if any_refused or pending.any_failed else 0


class _PendingResults:
    """The command's open jobs, whose results are awaited and written in the order of the inputs."""

    def __init__(self, session: Session, writer: ResultWriter, *, titled: bool) -> None:
        self._session = session
        self._writer = writer
        self._titled = titled
        #: Each open job, with its input's label and its output's stem.
        self.jobs: deque[tuple[Job[Any], str, Path | None]] = deque()
        self.any_failed = False

    def add(self, job: Job[Any], label: str, stem: Path | None) -> None:
        self._session.cancel_on_exit(job)
        self.jobs.append((job, label, stem))
        if len(self.jobs) >= _MAX_IN_FLIGHT:
            self.write_oldest()

    def write_oldest(self) -> None:
        job, label, stem = self.jobs.popleft()
        try:
            result: Transcript | Diarization = self._session.wait(job, label)
        except (JobFailed, JobCancelled) as error:
            say(f"Error: {label}: {error}")
            self.any_failed = True
            if not isinstance(error.result, Transcript | Diarization):
                return
            result = error.result
        print_warnings(result, label)
        try:
            self._writer.write(result, label, stem, titled=self._titled)
            if stem and isinstance(result, Transcript) and result.audio:
                save_audio(self._session.transport, job, result, Path(f"{stem}{extension(_REDACTED)}"))
        except FleetError as error:
            if stem is None:
                raise
            say(f"Error: {error.message} The result is kept: speechfleet jobs wait {job.id}")
            self.any_failed = True
            return
        format = self._writer.formats[0]
        if stem is None and format != "json":
            print_steps(result, job.id, to_stdout=format == "text")


def _submit(send: Callable[..., Job[Any]], location: str, pending: _PendingResults) -> Job[Any]:
    """While the fleet is busy, wait for this command's earlier jobs, so that admission doesn't time out behind them."""
    while pending.jobs:
        # Only a file or a URL can be sent again after a refusal. A pipe can be read only once, so it is sent after the
        # earlier jobs have ended.
        if "://" in location or (location != "-" and os.path.isfile(location)):  # noqa: PTH113
            with suppress(FleetBusy):
                return send(location, admission_timeout=0)
        pending.write_oldest()
    return send(sys.stdin.buffer if location == "-" else location)


def _without_duplicates(inputs: Sequence[str]) -> list[str]:
    by_full_path = {each if "://" in each else os.path.normpath(Path.cwd() / each): each for each in inputs}
    return list(by_full_path.values())
