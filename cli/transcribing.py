"""`transcribe` and `render`."""

import os
import re
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from speechfleet.cli.outputs import extension, output_stems
from speechfleet.cli.session import Session
from speechfleet.cli.terminal import emit, exit_status, read_input, say, tell_warnings, usage_error
from speechfleet.client import Job, render
from speechfleet.client.saving import whole_file
from speechfleet.contract.errors import FleetBusy, FleetError, JobCancelled, JobFailed, JobRefused, explain
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import Transcript
from speechfleet.store.connection import without_secrets

#: Enough to keep many workers busy, without copying every input before the first result.
_IN_FLIGHT = 64


def read_keywords(path: Path | None) -> list[str]:
    """One to a line. Commas, semicolons and tabs part them too, as in a spreadsheet's export."""
    if path is None:
        return []
    return [
        word for cell in re.split(r"[\n,;\t]", read_input(path)) if (word := cell.strip().strip('"').strip())
    ]


def render_file(path: Path, format: str) -> None:
    try:
        transcript = Transcript.model_validate_json(read_input(path))
    except ValidationError as error:
        raise usage_error(
            f"{path} is not a transcript, as `--format json` writes it for one input: {explain(error)}"
        ) from None
    emit(render(transcript, format))


def transcribe(
    audio: Sequence[str],
    fields: Mapping[str, Any],
    priority: Any,
    formats: Sequence[str],
    out: Path | None,
    *,
    detach: bool,
) -> int:
    """Gives the exit status. A file that fails doesn't stop the others."""
    TranscribeRequest.parse({"audio": "checked later", **fields})
    inputs = list(
        {each if "://" in each else os.path.normpath(Path.cwd() / each): each for each in audio}.values()
    )
    stems = _plan_outputs(inputs, formats, out, detach=detach)
    waiting: deque[tuple[Job[Transcript], str, Path | None]] = deque()
    delivered = 0
    with Session.for_jobs(detach=detach) as session:

        def deliver_oldest() -> None:
            nonlocal delivered
            job, label, stem = waiting.popleft()
            delivered += _deliver(session, job, label, stem, formats, titled=len(inputs) > 1)

        def submit(location: str) -> Job[Transcript]:
            """While its own jobs keep the fleet busy, it waits for them, however long they take."""
            while waiting:
                # A pipe can be read only once.
                if "://" in location or (location != "-" and os.path.isfile(location)):  # noqa: PTH113
                    with suppress(FleetBusy):
                        return session.transcribe(location, priority=priority, admission_timeout=0, **fields)
                deliver_oldest()
            return session.transcribe(
                sys.stdin.buffer if location == "-" else location, priority=priority, **fields
            )

        for location, stem in zip(inputs, stems, strict=True):
            try:
                job = submit(location)
            except JobRefused as error:
                if exit_status(error) != 1:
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
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise usage_error(f"Can't use {out} as the folder for --out: {error.strerror}.") from None
    if not os.access(out, os.W_OK):
        raise usage_error(f"Can't write in {out}, the folder for --out.")
    return output_stems(inputs, out, formats)


def _deliver(
    session: Session,
    job: Job[Transcript],
    label: str,
    stem: Path | None,
    formats: Sequence[str],
    *,
    titled: bool,
) -> bool:
    try:
        transcript: Transcript = session.wait(job, label)
    except (JobFailed, JobCancelled) as error:
        say(f"Error: {label}: {error}")
        return False
    tell_warnings(transcript, label)
    if stem is None:
        if titled:
            say(f"==> {label} <==")
        emit(render(transcript, formats[0]))
        return True
    for format in dict.fromkeys(formats):
        path = Path(f"{stem}{extension(format)}")
        try:
            with whole_file(path) as file:
                file.write(render(transcript, format).encode())
        except FleetError as error:
            say(f"Error: {error.message} The result is kept: speechfleet jobs wait {job.id}")
            return False
        say(f"Wrote {path}")
    return True
