"""The declarations of the commands that send jobs. `fields.py` turns their options into request fields by name."""

import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from speechfleet.cli.options import (
    AnswerFormat,
    ChatOptions,
    Config,
    EnrolledVoices,
    MaxLineChars,
    MaxLines,
    OutFolder,
    Priority,
    PriorityOption,
    RecognitionOptions,
    Recordings,
    SingleJobOptions,
    SpeakerLabels,
    SpeakerOptions,
    SpeechOptions,
    Then,
    Track,
    TranscriptFormat,
    TurnsFormat,
    Words,
    expand_groups,
    flatten,
)

app = typer.Typer()
# A text argument may begin with a minus, which Click would otherwise parse as short options such as -h.
_TAKES_TEXT = {"ignore_unknown_options": True, "help_option_names": ["--help"]}


@app.command()
@expand_groups
def transcribe(
    *,
    audio: Recordings,
    recognition: RecognitionOptions,
    speakers: SpeakerOptions,
    voices: EnrolledVoices = None,
    format: Annotated[
        list[TranscriptFormat] | None,
        Option(case_sensitive=False, help="Repeat it with --out. [default: text]"),
    ] = None,
    max_line_chars: MaxLineChars = 42,
    max_lines: MaxLines = 2,
    speaker_labels: SpeakerLabels = True,
    out: OutFolder = None,
    unit: Annotated[str | None, Option(help="[default: asr]")] = None,
    send: SingleJobOptions,
) -> None:
    """Transcribe recordings."""
    from speechfleet.cli.transcribe import run_audio_jobs

    raise typer.Exit(run_audio_jobs("transcribe", audio, format or ["text"], flatten(locals())))


@app.command()
@expand_groups
def align(
    *,
    audio: Annotated[str, Argument(metavar="AUDIO", help="An audio or video file, a URL, or - for stdin.")],
    text_file: Annotated[Path, Option(metavar="FILE", help="What is said in it.")],
    language: Annotated[str | None, Option(help="Refuse the job unless the unit's model has it.")] = None,
    track: Track = None,
    format: Annotated[
        list[TranscriptFormat] | None,
        Option(case_sensitive=False, help="Repeat it with --out. [default: json]"),
    ] = None,
    max_line_chars: MaxLineChars = 42,
    max_lines: MaxLines = 2,
    speaker_labels: SpeakerLabels = True,
    out: OutFolder = None,
    unit: Annotated[str | None, Option(help="[default: align]")] = None,
    send: SingleJobOptions,
) -> None:
    """Time each word of a text against its recording."""
    from speechfleet.cli.transcribe import run_align

    raise typer.Exit(run_align(audio, text_file, format or ["json"], flatten(locals())))


@app.command()
@expand_groups
def diarize(
    *,
    audio: Recordings,
    track: Track = None,
    speakers: SpeakerOptions,
    voices: EnrolledVoices = None,
    format: Annotated[
        list[TurnsFormat] | None, Option(case_sensitive=False, help="Repeat it with --out. [default: rttm]")
    ] = None,
    out: OutFolder = None,
    unit: Annotated[str | None, Option(help="[default: diarize]")] = None,
    send: SingleJobOptions,
) -> None:
    """Find who spoke when."""
    from speechfleet.cli.transcribe import run_audio_jobs

    raise typer.Exit(run_audio_jobs("diarize", audio, format or ["rttm"], flatten(locals())))


def _refuse_option(context: typer.Context, text: str | None) -> None:
    """With `_TAKES_TEXT`, a misspelt option or -h arrives as the text argument, and must not be sent as a job."""
    if text == "-h":
        print(context.get_help())
        raise typer.Exit
    if text and re.fullmatch(r"--[a-z][\w-]*(=.*)?|-[a-z]", text):
        raise typer.BadParameter(f"no such option: {text}")


@app.command(context_settings=_TAKES_TEXT)
@expand_groups
def speak(
    *,
    context: typer.Context,
    text: Annotated[str | None, Argument(metavar="[TEXT]", help="Or - for stdin.")] = None,
    text_file: Annotated[Path | None, Option(metavar="FILE", help="Read the text from here.")] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The extension sets the format. - streams to stdout.")
    ] = None,
    voice: Annotated[
        str | None, Option(help="A built-in or an enrolled one. [default: the unit's first]")
    ] = None,
    speed: Annotated[float, Option(metavar="X", help="From 0.25 to 4.")] = 1,
    format: Annotated[str | None, Option(help="wav, mp3, opus, flac, aac, pcm or mulaw.")] = None,
    sample_rate: Annotated[int | None, Option(metavar="HZ", help="[default: the voice's]")] = None,
    speech: SpeechOptions,
    words: Words = False,
    captions: Annotated[
        Path | None, Option(metavar="FILE", help="Also write an .srt or a .vtt file.")
    ] = None,
    unit: Annotated[str | None, Option(help="[default: the voice's own, or tts]")] = None,
    send: SingleJobOptions,
) -> None:
    """Speak a text."""
    _refuse_option(context, text)
    from speechfleet.cli.speak import run_speak

    run_speak(text, text_file, out, flatten(locals()))


@app.command(context_settings=_TAKES_TEXT)
@expand_groups
def generate(
    *,
    context: typer.Context,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help="Or - for stdin.")] = None,
    text_file: Annotated[Path | None, Option(metavar="FILE", help="Read the prompt from here.")] = None,
    chat: ChatOptions,
    cache_policy: Annotated[
        str | None, Option(metavar="P", help="on, off or adaptive. [default: the unit's]")
    ] = None,
    temperature: Annotated[float | None, Option(metavar="X", help="[default: greedy]")] = None,
    top_p: Annotated[float | None, Option(metavar="X", help="With a temperature.")] = None,
    repetition_penalty: Annotated[float | None, Option(metavar="X", help="[default: the model's]")] = None,
    format: Annotated[AnswerFormat, Option(case_sensitive=False)] = AnswerFormat.text,
    unit: Annotated[str | None, Option(help="[default: llm]")] = None,
    send: SingleJobOptions,
) -> None:
    """Have a chat model answer a prompt."""
    _refuse_option(context, prompt)
    from speechfleet.cli.generate import run_generate

    run_generate(prompt, text_file, flatten(locals()))


@app.command(context_settings={"ignore_unknown_options": True})
@expand_groups
def call(
    *,
    unit: Annotated[str, Argument(metavar="UNIT")],
    payload: Annotated[str, Argument(metavar="JSON", help="The payload, or - to read it from stdin.")],
    send: SingleJobOptions,
) -> None:
    """Call a function unit, and print its result as JSON."""
    from speechfleet.cli.call import run_call

    run_call(unit, payload, flatten(locals()))


@app.command()
@expand_groups
def batch(
    *,
    source: Annotated[
        str,
        Argument(metavar="FOLDER|MANIFEST", help="A folder, an S3 prefix, or a CSV, TSV or JSON Lines file."),
    ],
    out: Annotated[str, Option(metavar="DIR", help="For the outputs, the batch's state and its report.")],
    format: Annotated[
        list[str] | None,
        Option(
            help="text, md, json, srt, vtt, tsv, rttm or a speech format. Repeat it. [default: text, or wav]"
        ),
    ] = None,
    redo: Annotated[bool, Option("--redo", help="Also rerun the finished rows.")] = False,
    recognition: RecognitionOptions,
    speakers: SpeakerOptions,
    voices: Annotated[
        list[str] | None,
        Option("--voice", metavar="NAME", help="Enrolled voices to name, or the one to speak in."),
    ] = None,
    max_line_chars: MaxLineChars = 42,
    max_lines: MaxLines = 2,
    speaker_labels: SpeakerLabels = True,
    speed: Annotated[float | None, Option(metavar="X", help="The speech's speed, from 0.25 to 4.")] = None,
    speech: SpeechOptions,
    chat: ChatOptions,
    unit: Annotated[
        str | None, Option(help="The unit decides the task. [default: by each row's input]")
    ] = None,
    then: Then = None,
    priority: PriorityOption = Priority.low,
    in_flight: Annotated[
        int | None, Option(metavar="N", help="The most jobs in the fleet at once. [default: by its rate]")
    ] = None,
    config: Config = None,
) -> None:
    """Run a job for each file or row. Run it again to resume."""
    from speechfleet.cli.batch import run_batch

    raise typer.Exit(run_batch(source, out, flatten(locals())))
