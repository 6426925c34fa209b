"""The commands that send jobs, and their options. Each imports what it needs only when it runs."""

import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from speechfleet.cli.options import (
    Config,
    Detach,
    Format,
    Known,
    LineChars,
    Lines,
    OutFolder,
    Priority,
    Recordings,
    Speakers,
    TurnsFormat,
    Urgency,
)

app = typer.Typer()


@app.command()
def transcribe(
    audio: Recordings,
    language: Annotated[str | None, Option(help="A code or a name. [default: detected]")] = None,
    prompt: Annotated[str | None, Option(help="Text that sets the style and the subject.")] = None,
    keywords_file: Annotated[Path | None, Option(help="Names and terms to expect, one to a line.")] = None,
    translate: Annotated[bool, Option("--translate", help="Give the text in English.")] = False,
    words: Annotated[bool, Option("--words", help="Time every word.")] = False,
    split_channels: Annotated[bool, Option("--split-channels", help="Hear each channel on its own.")] = False,
    diarize: Annotated[bool, Option("--diarize", help="Give each word its speaker.")] = False,
    num_speakers: Speakers = None,
    min_speakers: Speakers = None,
    max_speakers: Speakers = None,
    voice: Known = None,
    format: Annotated[
        list[Format] | None, Option(case_sensitive=False, help="Repeat it with --out. [default: text]")
    ] = None,
    max_line_chars: LineChars = 42,
    max_lines: Lines = 2,
    out: OutFolder = None,
    unit: Annotated[str | None, Option(help="[default: asr]")] = None,
    priority: Urgency = Priority.normal,
    detach: Detach = False,
    config: Config = None,
) -> None:
    """Transcribe recordings."""
    from speechfleet.cli import transcribing

    formats = [each.value for each in format or [Format.text]]
    fields = {
        "language": language,
        "prompt": prompt,
        "keywords": transcribing.read_keywords(keywords_file),
        "translate": translate,
        "words": words,
        "split_channels": split_channels,
        "diarize": diarize,
        "num_speakers": num_speakers,
        "min_speakers": min_speakers,
        "max_speakers": max_speakers,
        "voices": voice,
        "unit": unit,
    }
    writing = transcribing.Writing(formats, out, max_line_chars, max_lines)
    raise typer.Exit(transcribing.listen("transcribe", audio, fields, priority.value, writing, detach=detach))


@app.command()
def align(
    audio: Annotated[str, Argument(metavar="AUDIO", help="An audio or video file, a URL, or - for stdin.")],
    text_file: Annotated[Path, Option(metavar="FILE", help="What is said in it.")],
    language: Annotated[str | None, Option(help="Refuse the job unless the unit's model has it.")] = None,
    format: Annotated[
        list[Format] | None, Option(case_sensitive=False, help="Repeat it with --out. [default: json]")
    ] = None,
    max_line_chars: LineChars = 42,
    max_lines: Lines = 2,
    out: OutFolder = None,
    unit: Annotated[str | None, Option(help="[default: align]")] = None,
    priority: Urgency = Priority.normal,
    detach: Detach = False,
    config: Config = None,
) -> None:
    """Time each word of a text against its recording."""
    from speechfleet.cli import transcribing

    writing = transcribing.Writing(
        [each.value for each in format or [Format.json]], out, max_line_chars, max_lines
    )
    fields = {"language": language, "unit": unit}
    raise typer.Exit(transcribing.align(audio, text_file, fields, priority.value, writing, detach=detach))


@app.command("diarize")
def find_speakers(
    audio: Recordings,
    num_speakers: Speakers = None,
    min_speakers: Speakers = None,
    max_speakers: Speakers = None,
    voice: Known = None,
    format: Annotated[
        list[TurnsFormat] | None, Option(case_sensitive=False, help="Repeat it with --out. [default: rttm]")
    ] = None,
    out: OutFolder = None,
    unit: Annotated[str | None, Option(help="[default: diarize]")] = None,
    priority: Urgency = Priority.normal,
    detach: Detach = False,
    config: Config = None,
) -> None:
    """Find who spoke when."""
    from speechfleet.cli import transcribing

    counts = {"num_speakers": num_speakers, "min_speakers": min_speakers, "max_speakers": max_speakers}
    fields = {**counts, "voices": voice, "unit": unit}
    writing = transcribing.Writing([each.value for each in format or [TurnsFormat.rttm]], out)
    raise typer.Exit(transcribing.listen("diarize", audio, fields, priority.value, writing, detach=detach))


# A text may begin with a minus, and would then be searched for the letters of short options.
@app.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
def speak(
    context: typer.Context,
    text: Annotated[str | None, Argument(metavar="[TEXT]", help="Or - for stdin.")] = None,
    text_file: Annotated[Path | None, Option(metavar="FILE", help="Read the text from here.")] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Its extension sets the format. - streams to stdout.")
    ] = None,
    voice: Annotated[
        str | None, Option(help="A built-in or an enrolled one. [default: the unit's first]")
    ] = None,
    speed: Annotated[float, Option(metavar="X", help="From 0.25 to 4.")] = 1,
    format: Annotated[str | None, Option(help="wav, mp3, opus, flac, aac, pcm or mulaw.")] = None,
    unit: Annotated[str | None, Option(help="[default: tts, or clone for an enrolled voice]")] = None,
    priority: Urgency = Priority.normal,
    detach: Detach = False,
    config: Config = None,
) -> None:
    """Speak a text."""
    if text == "-h":
        print(context.get_help())
        return
    if text and re.fullmatch(r"--[a-z][\w-]*(=.*)?|-[a-z]", text):
        raise typer.BadParameter(f"no such option: {text}")
    from speechfleet.cli import speaking

    fields = {"voice": voice, "speed": speed, "format": format, "unit": unit}
    speaking.speak(text, text_file, out, fields, priority.value, detach=detach)


@app.command(context_settings={"ignore_unknown_options": True})
def call(
    unit: Annotated[str, Argument(metavar="UNIT")],
    payload: Annotated[str, Argument(metavar="JSON", help="The payload, or - to read it from stdin.")],
    priority: Urgency = Priority.normal,
    detach: Detach = False,
    config: Config = None,
) -> None:
    """Call a function unit, and print its result as JSON."""
    from speechfleet.cli import calling

    calling.call(unit, payload, priority.value, detach=detach)
