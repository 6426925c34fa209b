"""`speak`."""

import os
import sys
from pathlib import Path
from typing import Any, get_args

from speechfleet.cli.fields import Given, request_fields
from speechfleet.cli.session import Session
from speechfleet.cli.terminal import emit, emit_bytes, given_text, say, tell_steps, tell_warnings, usage_error
from speechfleet.client import Job, render
from speechfleet.client.saving import whole_file
from speechfleet.client.transports.base import Transport
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import SpeakRequest
from speechfleet.contract.results import speech_in
from speechfleet.contract.speech import FORMAT_NAMES, SpeechFormat
from speechfleet.contract.string_fields import markup_of


def speak(text: str | None, text_file: Path | None, out: Path | None, given: Given) -> None:
    fields, priority, detach = request_fields(SpeakRequest, given), given["priority"].value, given["detach"]
    text = given_text(text, text_file, "TEXT")
    is_piped = str(out) == "-"
    fields = {**fields, "format": fields["format"] or (_format_of(out) if out and not is_piped else None)}
    fields["markup"] = fields["markup"] or markup_of(text_file.name if text_file else "")
    if captions := given["captions"]:
        _check_captions(captions, out, text_file, detach=detach)
        fields["words"] = True
    SpeakRequest.parse({"text": text, **fields})
    if not detach:
        _check_output(out, text_file)
    with Session.for_jobs(detach=detach) as session:
        job = session.speak(text, priority=priority, **fields)
        if detach or out is None:
            emit(f"{job.id}\n")
            say(f"Fetch its audio with: speechfleet jobs wait {job.id} --out FILE")
            return
        session.own(job)
        for chunk in job.stream() if is_piped else ():
            emit_bytes(chunk)
        tell_warnings(result := session.wait(job, str(out)), str(out))
        tell_steps(result, job.id, to_stdout=not is_piped)
        if not is_piped:
            save(session.transport, job, out)
        if captions:
            with whole_file(captions) as file:
                file.write(render(result, captions.suffix[1:].lower()).encode())
            say(f"Wrote {captions}")


def save(transport: Transport, job: Job[Any], out: Path) -> None:
    if not (speech := speech_in(job.result())):
        raise usage_error(f"Job {job.id} is no speech job, so it has no audio for --out.")
    if str(out) == "-":
        _check_output(out, None)
        for chunk in transport.read_audio(job.id, speech):
            emit_bytes(chunk)
        return
    named = out.suffix.lower().removeprefix(".")
    if FORMAT_NAMES.get(named, named) in set(get_args(SpeechFormat)) - {speech.format}:
        say(f"Warning: the job's audio is {speech.format}, and is not converted to suit the name {out}.")
    try:
        job.save(out)
    except FleetError as error:
        if error.code not in ("output_failed", "storage_failed"):
            raise
        kept = f"To try again: speechfleet jobs wait {job.id} --out FILE"
        raise type(error)(error.code, f"{error.message} {kept}") from None
    say(f"Wrote {out}: {speech.duration:.1f} s of {speech.format} at {speech.sample_rate} Hz")


def _format_of(out: Path) -> str:
    name = out.suffix.lower().removeprefix(".")
    if name not in (*get_args(SpeechFormat), *FORMAT_NAMES):
        known = ", ".join(f".{each}" for each in get_args(SpeechFormat))
        raise usage_error(f"The extension of {out} names no format. Use one of {known}, or give --format.")
    return name


def _check_captions(captions: Path, out: Path | None, text_file: Path | None, *, detach: bool) -> None:
    if detach:
        raise usage_error(
            "--captions can't go with --detach. Give --words, and render the job's result later."
        )
    if captions.suffix.lower() not in (".srt", ".vtt") or captions == out:
        raise usage_error("--captions takes a file of its own, whose name ends in .srt or .vtt.")
    _check_output(captions, text_file, "--captions")


def _check_output(out: Path | None, text_file: Path | None, option: str = "--out") -> None:
    """Check an output's place before the job is sent."""
    if out is None:
        raise usage_error("Say where the audio goes: --out FILE, or --out - for stdout.")
    if str(out) == "-":
        if sys.stdout.isatty():
            raise usage_error("stdout is a terminal. Pipe the audio to a player, or give --out FILE.")
        return
    if text_file and os.path.realpath(text_file) == os.path.realpath(out):
        raise usage_error(f"{out} is the text's own file.")
    nearest = next(each for each in (out.absolute(), *out.absolute().parents) if os.path.exists(each))  # noqa: PTH110
    if nearest.is_dir() == (nearest == out.absolute()) or not os.access(nearest, os.W_OK):
        raise usage_error(
            f"Can't write {out}. {option} takes a file's name, in a folder that you may write in."
        )
