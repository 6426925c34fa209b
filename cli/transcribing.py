"""`transcribe`, `align`, `diarize` and `render`."""

import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from pydantic import ValidationError

from speechfleet.cli.fields import Given, request_fields
from speechfleet.cli.outputs import output_stems
from speechfleet.cli.session import Session
from speechfleet.cli.terminal import (
    emit,
    exit_status,
    read_input,
    say,
    tell_steps,
    tell_warnings,
    usage_error,
)
from speechfleet.client import Job, render
from speechfleet.client.formats.rendering import captions_of, extension
from speechfleet.client.options import AUDIO_PLACEHOLDER
from speechfleet.client.saving import make_folder, whole_file
from speechfleet.contract.errors import FleetBusy, FleetError, JobCancelled, JobFailed, JobRefused, explain
from speechfleet.contract.limits import MAX_TRANSCRIPT_FILE_BYTES
from speechfleet.contract.requests import REQUESTS
from speechfleet.contract.results import Diarization, Speech, Transcript
from speechfleet.store.redis.client import without_secrets

#: Enough to keep many workers busy, without copying every input before the first result.
_IN_FLIGHT = 64


@dataclass(frozen=True)
class OutputWriter:
    """How and where results are written."""

    formats: Sequence[str]
    out: Path | None = None
    max_line_chars: int = 42
    max_lines: int = 2

    def text(self, result: Transcript | Diarization, format: str, name: str = "audio") -> str:
        return render(result, format, max_line_chars=self.max_line_chars, max_lines=self.max_lines, name=name)


def render_files(paths: Sequence[Path], writer: OutputWriter) -> int:
    """Returns the exit status. A file that fails doesn't stop the others."""
    status, names = 0, list(dict.fromkeys(map(str, paths)))
    for name, stem in zip(names, _plan_outputs(names, writer.formats, writer.out, detach=False), strict=True):
        try:
            _write(_read_result(Path(name), writer.formats[0]), name, stem, writer, titled=len(names) > 1)
        except FleetError as error:
            say(f"Error: {error}")
            status = max(status, exit_status(error))
    return status


def _read_result(path: Path, format: str) -> Transcript | Diarization:
    kind, name = (Diarization, "a diarization") if format == "rttm" else (Transcript, "a transcript")
    text = read_input(path, MAX_TRANSCRIPT_FILE_BYTES)
    try:
        result = kind.model_validate_json(text)
    except ValidationError as error:
        with suppress(ValidationError):
            if kind is Transcript and (speech := Speech.model_validate_json(text)).segments:
                return captions_of(speech)
        raise usage_error(
            f"{path} is not {name}, as `--format json` writes it for one input: {explain(error)}"
        ) from None
    assert isinstance(result, Transcript | Diarization)
    return result


def align(audio: str, text_file: Path, formats: Sequence[str], given: Given) -> int:
    if audio == str(text_file) == "-":
        raise usage_error("Only one of the audio and the text can come from stdin.")
    if (out := given["out"]) and any(
        os.path.realpath(f"{output_stems([audio], out, [format])[0]}{extension(format)}")
        == os.path.realpath(text_file)
        for format in formats
    ):
        raise usage_error(f"The result would replace {text_file}. Use another --out.")
    return listen("align", [audio], formats, given, text=read_input(text_file))


def listen(task: str, audio: Sequence[str], formats: Sequence[str], given: Given, **more: Any) -> int:
    """Send a job for each recording, and return the exit status. A file that fails doesn't stop the others."""
    kind, priority, detach = REQUESTS[f"speechfleet.{task}"], given["priority"].value, given["detach"]
    fields = request_fields(kind, given) | more
    kind.parse({"audio": AUDIO_PLACEHOLDER, **fields})
    room = {name: given[name] for name in ("max_line_chars", "max_lines") if name in given}
    # Only JSON has the steps' results.
    formats = [*formats, "json"] if fields["then"] and given["out"] else formats
    writer = OutputWriter(list(map(str, formats)), given["out"], **room)
    inputs = list(
        {each if "://" in each else os.path.normpath(Path.cwd() / each): each for each in audio}.values()
    )
    stems = _plan_outputs(inputs, writer.formats, writer.out, detach=detach)
    waiting: deque[tuple[Job[Any], str, Path | None]] = deque()
    delivered = 0
    with Session.for_jobs(detach=detach) as session:
        send: Callable[..., Job[Any]] = getattr(session, task)

        def deliver_oldest() -> None:
            nonlocal delivered
            job, label, stem = waiting.popleft()
            delivered += _deliver(session, job, label, stem, writer, titled=len(inputs) > 1)

        def submit(location: str) -> Job[Any]:
            """If the fleet is busy, deliver this command's earlier jobs first, however long they take."""
            while waiting:
                # A pipe can be read only once.
                if "://" in location or (location != "-" and os.path.isfile(location)):  # noqa: PTH113
                    with suppress(FleetBusy):
                        return send(location, priority=priority, admission_timeout=0, **fields)
                deliver_oldest()
            return send(sys.stdin.buffer if location == "-" else location, priority=priority, **fields)

        for location, stem in zip(inputs, stems, strict=True):
            try:
                job = submit(location)
            except JobRefused as error:
                if exit_status(error) != 1 or getattr(error, "quota", None) == "max_priority":
                    raise
                say(f"Error: {error}")
                continue
            if detach:
                emit(f"{job.id}\n")
                delivered += 1
                continue
            session.own(job)
            waiting.append((job, without_secrets(location), stem))
            if len(waiting) >= _IN_FLIGHT:
                deliver_oldest()
        while waiting:
            deliver_oldest()
    return 0 if delivered == len(inputs) else 1


def _plan_outputs(
    inputs: Sequence[str], formats: Sequence[str], out: Path | None, *, detach: bool
) -> Sequence[Path | None]:
    if out is None:
        if len(set(formats)) > 1:
            raise usage_error("Several formats need --out DIR.")
        return [None] * len(inputs)
    if detach:
        raise usage_error("--detach prints ids and writes no files, so it can't go with --out.")
    make_folder(out)
    return output_stems(inputs, out, formats)


def _deliver(
    session: Session,
    job: Job[Any],
    label: str,
    stem: Path | None,
    writer: OutputWriter,
    *,
    titled: bool,
) -> bool:
    try:
        result: Transcript | Diarization = session.wait(job, label)
    except (JobFailed, JobCancelled) as error:
        say(f"Error: {label}: {error}")
        return False
    tell_warnings(result, label)
    try:
        _write(result, label, stem, writer, titled=titled)
    except FleetError as error:
        if stem is None:
            raise
        say(f"Error: {error.message} The result is kept: speechfleet jobs wait {job.id}")
        return False
    if stem is None and writer.formats[0] != "json":
        tell_steps(result, job.id, to_stdout=writer.formats[0] == "text")
    return True


def _write(
    result: Transcript | Diarization, label: str, stem: Path | None, writer: OutputWriter, *, titled: bool
) -> None:
    if stem is None:
        if titled:
            say(f"==> {label} <==")
        emit(writer.text(result, writer.formats[0], PurePath(label).stem))
        return
    for format in dict.fromkeys(writer.formats):
        with whole_file(path := Path(f"{stem}{extension(format)}")) as file:
            file.write(writer.text(result, format, stem.name).encode())
        say(f"Wrote {path}")
