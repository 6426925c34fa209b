"""The options that several commands share. An option that has a request field's name sets that field."""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass
from datetime import datetime
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


class TranscriptFormat(StrEnum):
    text = "text"
    md = "md"
    json = "json"
    srt = "srt"
    vtt = "vtt"
    tsv = "tsv"


class RenderFormat(StrEnum):
    text = "text"
    md = "md"
    json = "json"
    srt = "srt"
    vtt = "vtt"
    tsv = "tsv"
    rttm = "rttm"


class TurnsFormat(StrEnum):
    rttm = "rttm"
    json = "json"


class AnswerFormat(StrEnum):
    text = "text"
    json = "json"


class Priority(StrEnum):
    high = "high"
    normal = "normal"
    low = "low"


class State(StrEnum):
    queued = "queued"
    running = "running"
    succeeded = "succeeded"
    failed = "failed"
    cancelled = "cancelled"


def _use_config(path: Path | None) -> None:
    # The path goes into the environment, so that every process that the command starts reads the same file.
    if path:
        os.environ["SPEECHFLEET_CONFIG"] = str(path.expanduser().absolute())


Config = Annotated[
    Path | None,
    Option("--config", callback=_use_config, help="The settings file. [default: ./speechfleet.toml]"),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
PriorityOption = Annotated[
    Priority, Option("--priority", case_sensitive=False, help="Which queue the job waits in.")
]
Recordings = Annotated[
    list[str], Argument(metavar="AUDIO...", help="Audio or video files, URLs, or - for stdin.")
]
OutFolder = Annotated[Path | None, Option("--out", metavar="DIR", help="Write a file for each input here.")]
MaxLineChars = Annotated[
    int, Option("--max-line-chars", min=0, metavar="N", help="For subtitles. 0 is no limit.")
]
MaxLines = Annotated[int, Option("--max-lines", min=0, metavar="N", help="In each subtitle. 0 is no limit.")]
SpeakerLabels = Annotated[
    bool, Option("--speaker-labels/--no-speaker-labels", help="Name the speakers. JSON always does.")
]
SpeakerCount = Annotated[int | None, Option(metavar="N", help="[default: found]")]
EnrolledVoices = Annotated[
    list[str] | None, Option("--voice", metavar="NAME", help="An enrolled voice to name. Repeat it.")
]
Words = Annotated[bool, Option("--words", help="Time every word.")]
Track = Annotated[int | None, Option(metavar="N", help="The audio track, from 1. [default: by language]")]
Then = Annotated[
    list[str] | None,
    Option(
        metavar="STEP",
        help="""A further step, as in '{"task": "generate", "system": "Summarise."}'. Repeat it.""",
    ),
]
Day = Annotated[
    datetime | None, Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help="In UTC, inclusive.")
]
VoiceName = Annotated[str, Argument(metavar="NAME")]
JobId = Annotated[str, Argument(metavar="ID")]
JobIds = Annotated[list[str], Argument(metavar="ID...")]


@dataclass
class RecognitionOptions:
    """The options that `transcribe` and `batch` share."""

    language: Annotated[str | None, Option(help="A code or a name. [default: detected]")] = None
    prompt: Annotated[str | None, Option(help="Text that sets the style and the subject.")] = None
    keywords_file: Annotated[Path | None, Option(help="Names and terms to expect, one to a line.")] = None
    translate: Annotated[bool, Option("--translate", help="Give the text in English.")] = False
    words: Words = False
    scores: Annotated[bool, Option("--scores", help="Give each segment the model's own scores.")] = False
    redact: Annotated[
        list[str] | None,
        Option(
            metavar="KINDS",
            help="Any of name, address, birth_date, secret, card, phone, email, iban, ssn and digits, or all.",
        ),
    ] = None
    redact_audio: Annotated[
        str | None, Option(metavar="HOW", help="beep or silence. Also write a redacted copy of the audio.")
    ] = None
    track: Track = None
    split_channels: Annotated[
        bool, Option("--split-channels", help="Transcribe each channel separately.")
    ] = False
    channel_names: Annotated[
        list[str] | None, Option("--channel-names", metavar="A,B", help="Split the channels, and name each.")
    ] = None
    diarize: Annotated[bool, Option("--diarize", help="Give each word its speaker.")] = False


@dataclass
class SpeakerOptions:
    """The options that `diarize`, `transcribe` and `batch` share."""

    num_speakers: SpeakerCount = None
    min_speakers: SpeakerCount = None
    max_speakers: SpeakerCount = None


@dataclass
class SpeechOptions:
    """The options that `speak` and `batch` share."""

    markup: Annotated[
        str | None, Option(help="none, markdown or ssml. [default: by the file's extension, .md or .ssml]")
    ] = None
    pronunciations: Annotated[
        list[str] | None,
        Option(
            metavar="WORD=SAID|FILE", help="A respelling or /IPA/, or a file with one to a line. Repeat it."
        ),
    ] = None


@dataclass
class ChatOptions:
    """The options that `generate` and `batch` share."""

    system: Annotated[str | None, Option(help="What the chat model is to do with the prompt.")] = None
    messages: Annotated[
        str | None, Option(metavar="JSON", help="A conversation in place of the prompt, or a file of one.")
    ] = None
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End the answer before this. Repeat it.")
    ] = None
    json_schema: Annotated[
        str | None, Option(metavar="JSON", help="A JSON Schema that the answer must fit, or a file of one.")
    ] = None
    max_new_tokens: Annotated[
        int | None, Option(metavar="N", help="The answer's limit. [default: the unit's, 4096]")
    ] = None


@dataclass
class SingleJobOptions:
    """The options that every job command except `batch` shares. `--help` lists them last."""

    then: Then = None
    priority: PriorityOption = Priority.normal
    detach: Annotated[bool, Option("--detach", help="Print the job's id and return.")] = False
    config: Config = None


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each dataclass parameter of a command as that dataclass's fields, since Typer has no option groups."""
    groups = {}
    parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        members = [parameter]
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            members = list(inspect.signature(parameter.annotation).parameters.values())
        parameters += [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in members]

    @wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in group.__annotations__})
        command(**values)

    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def flatten(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A command's `locals()`, with each group of options replaced by its fields."""
    flat = {}
    for name, value in parameters.items():
        flat.update(vars(value) if is_dataclass(value) else {name: value})
    return flat
