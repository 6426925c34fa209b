"""The options that several commands share."""

import os
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class Format(StrEnum):
    text = "text"
    json = "json"
    srt = "srt"
    vtt = "vtt"
    tsv = "tsv"


class SavedFormat(StrEnum):
    text = "text"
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
    # Through the environment, so that every process that a command starts reads the same file.
    if path:
        os.environ["SPEECHFLEET_CONFIG"] = str(path.expanduser().absolute())


Config = Annotated[
    Path | None,
    Option("--config", callback=_use_config, help="The settings file. [default: ./speechfleet.toml]"),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Urgency = Annotated[
    Priority, Option("--priority", case_sensitive=False, help="Which queue the job waits in.")
]
Detach = Annotated[bool, Option("--detach", help="Print the job's id and return.")]
Recordings = Annotated[
    list[str], Argument(metavar="AUDIO...", help="Audio or video files, URLs, or - for stdin.")
]
OutFolder = Annotated[Path | None, Option("--out", metavar="DIR", help="Write a file for each input here.")]
LineChars = Annotated[
    int, Option("--max-line-chars", min=0, metavar="N", help="For subtitles. 0 is no limit.")
]
Lines = Annotated[int, Option("--max-lines", min=0, metavar="N", help="In each subtitle. 0 is no limit.")]
Speakers = Annotated[int | None, Option(metavar="N", help="[default: found]")]
Known = Annotated[
    list[str] | None, Option("--voice", metavar="NAME", help="An enrolled voice to name. Repeat it.")
]
Language = Annotated[str | None, Option(help="A code or a name. [default: detected]")]
Prompt = Annotated[str | None, Option(help="Text that sets the style and the subject.")]
KeywordsFile = Annotated[Path | None, Option(help="Names and terms to expect, one to a line.")]
Translate = Annotated[bool, Option("--translate", help="Give the text in English.")]
Markup = Annotated[
    str | None, Option(help="none, markdown or ssml. [default: by the file's extension, .md or .ssml]")
]
Pronunciations = Annotated[
    list[str] | None,
    Option(metavar="WORD=SAID|FILE", help="A respelling or /IPA/, or a file with one to a line. Repeat it."),
]
Words = Annotated[bool, Option("--words", help="Time every word.")]
SplitChannels = Annotated[bool, Option("--split-channels", help="Hear each channel on its own.")]
Track = Annotated[int | None, Option(metavar="N", help="The sound track, from 1. [default: by language]")]
ChannelNames = Annotated[
    list[str] | None, Option("--channel-names", metavar="A,B", help="Split the channels, and name each.")
]
Redact = Annotated[
    list[str] | None, Option(metavar="KINDS", help="Any of card, phone, email, iban, ssn and digits, or all.")
]
Then = Annotated[
    list[str] | None,
    Option(
        metavar="STEP",
        help="""A further step, as in '{"task": "generate", "system": "Summarise."}'. Repeat it.""",
    ),
]
Scores = Annotated[bool, Option("--scores", help="Give each segment the model's own scores.")]
Day = Annotated[
    datetime | None, Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help="In UTC. It counts too.")
]
Diarize = Annotated[bool, Option("--diarize", help="Give each word its speaker.")]
System = Annotated[str | None, Option(help="What the chat model is to do with the prompt.")]
Messages = Annotated[
    str | None, Option(metavar="JSON", help="A conversation in place of the prompt, or a file of one.")
]
Stop = Annotated[list[str] | None, Option(metavar="TEXT", help="End the answer before this. Repeat it.")]
NewTokens = Annotated[int | None, Option(metavar="N", help="The answer's limit. [default: the unit's, 128]")]
VoiceName = Annotated[str, Argument(metavar="NAME")]
JobId = Annotated[str, Argument(metavar="ID")]
JobIds = Annotated[list[str], Argument(metavar="ID...")]
