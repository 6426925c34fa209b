"""The commands that send jobs, and their options. Each imports what it needs only when it runs."""

import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from speechfleet.cli.options import (
    AnswerFormat,
    ChannelNames,
    Config,
    Detach,
    Diarize,
    Format,
    KeywordsFile,
    Known,
    Language,
    LineChars,
    Lines,
    Markup,
    Messages,
    NewTokens,
    OutFolder,
    Priority,
    Prompt,
    Pronunciations,
    Recordings,
    Redact,
    Scores,
    Speakers,
    SplitChannels,
    Stop,
    System,
    Then,
    Track,
    Translate,
    TurnsFormat,
    Urgency,
    Words,
)

app = typer.Typer()
# A text may begin with a minus, and would then be searched for the letters of short options.
_TAKES_TEXT = {"ignore_unknown_options": True, "help_option_names": ["--help"]}


@app.command()
def transcribe(
    audio: Recordings,
    language: Language = None,
    prompt: Prompt = None,
    keywords_file: KeywordsFile = None,
    translate: Translate = False,
    words: Words = False,
    scores: Scores = False,
    redact: Redact = None,
    track: Track = None,
    split_channels: SplitChannels = False,
    channel_names: ChannelNames = None,
    diarize: Diarize = False,
    num_speakers: Speakers = None,
    min_speakers: Speakers = None,
    max_speakers: Speakers = None,
    voices: Known = None,
    format: Annotated[
        list[Format] | None, Option(case_sensitive=False, help="Repeat it with --out. [default: text]")
    ] = None,
    max_line_chars: LineChars = 42,
    max_lines: Lines = 2,
    out: OutFolder = None,
    unit: Annotated[str | None, Option(help="[default: asr]")] = None,
    then: Then = None,
    priority: Urgency = Priority.normal,
    detach: Detach = False,
    config: Config = None,
) -> None:
    """Transcribe recordings."""
    from speechfleet.cli import transcribing

    raise typer.Exit(transcribing.listen("transcribe", audio, format or ["text"], locals()))


@app.command()
def align(
    audio: Annotated[str, Argument(metavar="AUDIO", help="An audio or video file, a URL, or - for stdin.")],
    text_file: Annotated[Path, Option(metavar="FILE", help="What is said in it.")],
    language: Annotated[str | None, Option(help="Refuse the job unless the unit's model has it.")] = None,
    track: Track = None,
    format: Annotated[
        list[Format] | None, Option(case_sensitive=False, help="Repeat it with --out. [default: json]")
    ] = None,
    max_line_chars: LineChars = 42,
    max_lines: Lines = 2,
    out: OutFolder = None,
    unit: Annotated[str | None, Option(help="[default: align]")] = None,
    then: Then = None,
    priority: Urgency = Priority.normal,
    detach: Detach = False,
    config: Config = None,
) -> None:
    """Time each word of a text against its recording."""
    from speechfleet.cli import transcribing

    raise typer.Exit(transcribing.align(audio, text_file, format or ["json"], locals()))


@app.command("diarize")
def find_speakers(
    audio: Recordings,
    track: Track = None,
    num_speakers: Speakers = None,
    min_speakers: Speakers = None,
    max_speakers: Speakers = None,
    voices: Known = None,
    format: Annotated[
        list[TurnsFormat] | None, Option(case_sensitive=False, help="Repeat it with --out. [default: rttm]")
    ] = None,
    out: OutFolder = None,
    unit: Annotated[str | None, Option(help="[default: diarize]")] = None,
    then: Then = None,
    priority: Urgency = Priority.normal,
    detach: Detach = False,
    config: Config = None,
) -> None:
    """Find who spoke when."""
    from speechfleet.cli import transcribing

    raise typer.Exit(transcribing.listen("diarize", audio, format or ["rttm"], locals()))


def _refuse_option(context: typer.Context, text: str | None) -> None:
    if text == "-h":
        print(context.get_help())
        raise typer.Exit
    if text and re.fullmatch(r"--[a-z][\w-]*(=.*)?|-[a-z]", text):
        raise typer.BadParameter(f"no such option: {text}")


@app.command(context_settings=_TAKES_TEXT)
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
    sample_rate: Annotated[int | None, Option(metavar="HZ", help="[default: the voice's]")] = None,
    markup: Markup = None,
    pronunciations: Pronunciations = None,
    words: Words = False,
    captions: Annotated[
        Path | None, Option(metavar="FILE", help="Also write an .srt or a .vtt file.")
    ] = None,
    unit: Annotated[str | None, Option(help="[default: the voice's own, or tts]")] = None,
    then: Then = None,
    priority: Urgency = Priority.normal,
    detach: Detach = False,
    config: Config = None,
) -> None:
    """Speak a text."""
    _refuse_option(context, text)
    from speechfleet.cli import speaking

    speaking.speak(text, text_file, out, locals())


@app.command(context_settings=_TAKES_TEXT)
def generate(
    context: typer.Context,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help="Or - for stdin.")] = None,
    text_file: Annotated[Path | None, Option(metavar="FILE", help="Read the prompt from here.")] = None,
    system: System = None,
    messages: Messages = None,
    stop: Stop = None,
    max_new_tokens: NewTokens = None,
    cache_policy: Annotated[
        str | None, Option(metavar="P", help="on, off or adaptive. [default: the unit's]")
    ] = None,
    temperature: Annotated[float | None, Option(metavar="X", help="[default: greedy]")] = None,
    top_p: Annotated[float | None, Option(metavar="X", help="With a temperature.")] = None,
    repetition_penalty: Annotated[float | None, Option(metavar="X", help="[default: the model's]")] = None,
    format: Annotated[AnswerFormat, Option(case_sensitive=False)] = AnswerFormat.text,
    unit: Annotated[str | None, Option(help="[default: llm]")] = None,
    then: Then = None,
    priority: Urgency = Priority.normal,
    detach: Detach = False,
    config: Config = None,
) -> None:
    """Have a chat model answer a prompt."""
    _refuse_option(context, prompt)
    from speechfleet.cli import generating

    generating.generate(prompt, text_file, locals())


@app.command(context_settings={"ignore_unknown_options": True})
def call(
    unit: Annotated[str, Argument(metavar="UNIT")],
    payload: Annotated[str, Argument(metavar="JSON", help="The payload, or - to read it from stdin.")],
    then: Then = None,
    priority: Urgency = Priority.normal,
    detach: Detach = False,
    config: Config = None,
) -> None:
    """Call a function unit, and print its result as JSON."""
    from speechfleet.cli import calling

    calling.call(unit, payload, locals())


@app.command()
def batch(
    source: Annotated[
        str,
        Argument(metavar="FOLDER|MANIFEST", help="A folder, an S3 prefix, or a CSV, TSV or JSON Lines file."),
    ],
    out: Annotated[str, Option(metavar="DIR", help="For the outputs, the batch's state and its report.")],
    format: Annotated[
        list[str] | None,
        Option(
            help="text, json, srt, vtt, tsv or rttm, or a format of speech. Repeat it. [default: text, or wav]"
        ),
    ] = None,
    redo: Annotated[bool, Option("--redo", help="Also do what is finished.")] = False,
    language: Language = None,
    prompt: Prompt = None,
    keywords_file: KeywordsFile = None,
    translate: Translate = False,
    words: Words = False,
    scores: Scores = False,
    redact: Redact = None,
    track: Track = None,
    split_channels: SplitChannels = False,
    channel_names: ChannelNames = None,
    diarize: Diarize = False,
    num_speakers: Speakers = None,
    min_speakers: Speakers = None,
    max_speakers: Speakers = None,
    voices: Annotated[
        list[str] | None,
        Option("--voice", metavar="NAME", help="Enrolled voices to name, or the one to speak in."),
    ] = None,
    max_line_chars: LineChars = 42,
    max_lines: Lines = 2,
    speed: Annotated[float | None, Option(metavar="X", help="Of speech, from 0.25 to 4.")] = None,
    markup: Markup = None,
    pronunciations: Pronunciations = None,
    system: System = None,
    messages: Messages = None,
    stop: Stop = None,
    max_new_tokens: NewTokens = None,
    unit: Annotated[str | None, Option(help="It decides the task. [default: by each row's input]")] = None,
    then: Then = None,
    priority: Urgency = Priority.low,
    in_flight: Annotated[
        int | None, Option(metavar="N", help="The most jobs in the fleet at once. [default: by its rate]")
    ] = None,
    config: Config = None,
) -> None:
    """Run a job for each file or row. Run it again to go on."""
    from speechfleet.cli import batching

    raise typer.Exit(batching.batch(source, out, locals()))
