"""`speak`."""

import os
import sys
from pathlib import Path
from typing import Any, get_args

from speechfleet.cli.fields import Arguments, request_fields
from speechfleet.cli.session import Session
from speechfleet.cli.terminal import (
    emit,
    emit_bytes,
    print_steps,
    print_warnings,
    say,
    text_argument,
    usage_error,
)
from speechfleet.client import Job, render
from speechfleet.client.saving import atomic_write
from speechfleet.client.transports.base import Transport, no_audio_error
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import SpeakRequest
from speechfleet.contract.results import Result, Speech, audio_in
from speechfleet.contract.speech import FORMAT_NAMES, SpeechFormat
from speechfleet.contract.string_fields import markup_of


def run_speak(text: str | None, text_file: Path | None, out: Path | None, arguments: Arguments) -> None:
    fields = request_fields(SpeakRequest, arguments)
    detach = arguments["detach"]
    text = text_argument(text, text_file, "TEXT")
    is_piped = str(out) == "-"
    if not fields["format"]:
        fields["format"] = _format_of(out) if out and not is_piped else None
    if not fields["markup"]:
        fields["markup"] = markup_of(text_file.name if text_file else "")
    if captions := arguments["captions"]:
        _check_captions(captions, out, text_file, detach=detach)
        fields["words"] = True
    SpeakRequest.parse({"text": text, **fields})  # Fails before a fleet is started.
    if not detach:
        _check_output(out, text_file)
    with Session.for_jobs(detach=detach) as session:
        job = session.speak(text, priority=arguments["priority"].value, **fields)
        if detach or out is None:
            emit(f"{job.id}\n")
            say(f"Fetch its audio with: speechfleet jobs wait {job.id} --out FILE")
            return
        session.cancel_on_exit(job)
        if is_piped:
            for chunk in job.stream():
                emit_bytes(chunk)
        with session.result_so_far(job, str(out)) as result:
            print_warnings(result, str(out))
            print_steps(result, job.id, to_stdout=not is_piped)
            if not is_piped:
                save_audio(session.transport, job, result, out)
            if captions:
                with atomic_write(captions) as file:
                    file.write(render(result, captions.suffix[1:].lower()).encode())
                say(f"Wrote {captions}")


def save_audio(transport: Transport, job: Job[Any], result: Result, out: Path) -> None:
    if (audio := audio_in(result)) is None:
        raise no_audio_error(job.id)
    if str(out) == "-":
        _check_output(out, None)
        for chunk in transport.read_audio(job.id, audio):
            emit_bytes(chunk)
        return
    extension = out.suffix.lower().removeprefix(".")
    if FORMAT_NAMES.get(extension, extension) in set(get_args(SpeechFormat)) - {audio.format}:
        say(f"Warning: the job's audio is {audio.format}, and is not converted to suit the name {out}.")
    try:
        job.save(out)
    except FleetError as error:
        if error.code not in ("output_failed", "storage_failed"):
            raise
        advice = f"To try again: speechfleet jobs wait {job.id} --out FILE"
        raise type(error)(error.code, f"{error.message} {advice}") from None
    say(f"Wrote {out}: {_describe_audio(result)}")


def _describe_audio(result: Result) -> str:
    for each in (result, *result.then):
        if isinstance(each, Speech):
            return f"{each.duration:.1f} s of {each.format} at {each.sample_rate} Hz"
    return "the redacted recording"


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
    """Check that an output can be written before the job is sent, so that no work is wasted."""
    if out is None:
        raise usage_error("Say where the audio goes: --out FILE, or --out - for stdout.")
    if str(out) == "-":
        if sys.stdout.isatty():
            raise usage_error("stdout is a terminal. Pipe the audio to a player, or give --out FILE.")
        return
    if text_file and os.path.realpath(text_file) == os.path.realpath(out):
        raise usage_error(f"{out} is the text's own file.")
    path = out.absolute()
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))  # noqa: PTH110  (never raises)
    # An existing output must be a file, and a new output's nearest existing ancestor must be a folder.
    is_usable = not nearest.is_dir() if nearest == path else nearest.is_dir()
    if not (is_usable and os.access(nearest, os.W_OK)):
        raise usage_error(
            f"Can't write {out}. {option} takes a file's name, in a folder that you may write in."
        )
