"""The commands and their options. Each imports what it needs only when it runs, so that `--help` is quick."""

import os
import re
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer(
    help="A Celery worker fleet for speech models.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
jobs = typer.Typer(
    help="Look at jobs, and cancel, retry or delete them.", no_args_is_help=True, rich_markup_mode=None
)
app.add_typer(jobs, name="jobs")
voices = typer.Typer(help="Enrol, list and remove voices.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(voices, name="voices")


class Format(StrEnum):
    text = "text"
    json = "json"
    srt = "srt"
    vtt = "vtt"
    tsv = "tsv"


class TurnsFormat(StrEnum):
    rttm = "rttm"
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


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("speechfleet"))
        raise typer.Exit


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
VoiceName = Annotated[str, Argument(metavar="NAME")]
JobId = Annotated[str, Argument(metavar="ID")]
JobIds = Annotated[list[str], Argument(metavar="ID...")]


@app.callback()
def _options(
    config: Config = None,
    version: Annotated[bool, Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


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


@app.command()
def render(
    transcript: Annotated[Path, Argument(metavar="TRANSCRIPT.json", help="Or - for stdin.")],
    format: Annotated[Format, Option(case_sensitive=False)] = Format.text,
    max_line_chars: LineChars = 42,
    max_lines: Lines = 2,
    config: Config = None,
) -> None:
    """Print a saved transcript in another format, with no fleet."""
    from speechfleet.cli import transcribing

    transcribing.render_file(
        transcript, transcribing.Writing([format.value], None, max_line_chars, max_lines)
    )


@voices.command("add")
def add_voice(
    name: VoiceName,
    audio: Annotated[
        str, Argument(metavar="AUDIO", help="2 to 60 s of one person speaking: a file, a URL, or -.")
    ],
    config: Config = None,
) -> None:
    """Enrol a voice, or replace it."""
    from speechfleet.cli import enrolling

    enrolling.add(name, audio)


@voices.command("list")
def list_voices(as_json: AsJson = False, config: Config = None) -> None:
    """List the built-in and the enrolled voices."""
    from speechfleet.cli import enrolling

    enrolling.list_voices(as_json=as_json)


@voices.command("remove")
def remove_voice(name: VoiceName, config: Config = None) -> None:
    """Delete a voice, and all that was derived from it."""
    from speechfleet.cli import enrolling

    enrolling.remove(name)


@voices.command("export")
def export_voice(
    name: VoiceName, file: Annotated[Path, Argument(metavar="FILE")], config: Config = None
) -> None:
    """Write an enrolled voice to a ZIP file."""
    from speechfleet.cli import enrolling

    enrolling.export(name, file)


@voices.command("import")
def import_voice(
    file: Annotated[str, Argument(metavar="FILE")],
    name: Annotated[str | None, Option(help="[default: the name in the file]")] = None,
    config: Config = None,
) -> None:
    """Enrol an exported voice."""
    from speechfleet.cli import enrolling

    enrolling.import_(file, name)


@jobs.command("list")
def list_jobs(
    state: Annotated[State | None, Option(case_sensitive=False, help="Only jobs in this state.")] = None,
    unit: Annotated[str | None, Option(help="Only this unit's.")] = None,
    limit: Annotated[int, Option(metavar="N", help="The most to list.")] = 1000,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """List jobs, the newest first."""
    from speechfleet.cli import inspecting

    inspecting.list_jobs(state and state.value, unit, limit, as_json=as_json)


@jobs.command()
def show(job_id: JobId, as_json: AsJson = False, config: Config = None) -> None:
    """Show a job's state, and its result or error."""
    from speechfleet.cli import inspecting

    inspecting.show_job(job_id, as_json=as_json)


@jobs.command()
def wait(
    job_id: JobId,
    timeout: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="Give up after this long.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Save a speech job's audio here.")] = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Wait for a job to end, and print its result."""
    from speechfleet.cli import inspecting

    inspecting.wait_for_job(job_id, timeout, out, as_json=as_json)


@jobs.command()
def cancel(job_ids: JobIds, config: Config = None) -> None:
    """Cancel jobs that wait or run."""
    from speechfleet.cli import inspecting

    raise typer.Exit(inspecting.change_jobs(job_ids, inspecting.cancel))


@jobs.command()
def retry(job_ids: JobIds, config: Config = None) -> None:
    """Queue failed or cancelled jobs again. They keep their ids and their finished parts."""
    from speechfleet.cli import inspecting

    raise typer.Exit(inspecting.change_jobs(job_ids, inspecting.retry))


@jobs.command()
def delete(job_ids: JobIds, config: Config = None) -> None:
    """Erase jobs: their records, results and files."""
    from speechfleet.cli import inspecting

    raise typer.Exit(inspecting.change_jobs(job_ids, inspecting.delete))


@app.command()
def status(
    as_json: AsJson = False,
    watch: Annotated[bool, Option("--watch", help="Keep it up to date, until Ctrl-C.")] = False,
    config: Config = None,
) -> None:
    """Show the workers, their memory and units, and the queues."""
    from speechfleet.cli.status import show_status

    show_status(as_json=as_json, watch=watch)


@app.command()
def evict(
    unit: Annotated[str | None, Argument(metavar="[UNIT]")] = None,
    everything: Annotated[bool, Option("--all", help="Every unit.")] = False,
    worker: Annotated[str | None, Option(metavar="NAME", help="[default: every worker]")] = None,
    hold: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Load nothing for this long afterwards.")
    ] = 0,
    timeout: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="Give up after this long.")
    ] = None,
    config: Config = None,
) -> None:
    """Unload units, and return once their memory is free."""
    if (unit is not None) == everything:
        raise typer.BadParameter("give either a UNIT or --all")
    from speechfleet.cli import status

    status.evict(unit, worker, hold, timeout)


@app.command()
def up(config: Config = None) -> None:
    """Run a fleet here, until Ctrl-C.

    It starts Redis if no redis_url is set, a worker for each device, and beat.
    """
    from speechfleet.cli import serving

    serving.up()


@app.command()
def worker(
    name: Annotated[str | None, Option(help="[default: the host's name and the process id]")] = None,
    units: Annotated[str | None, Option(metavar="A,B", help="Serve only these. [default: all]")] = None,
    config: Config = None,
) -> None:
    """Run one worker."""
    from speechfleet.cli import serving

    serving.worker(name, units)


@app.command()
def beat(config: Config = None) -> None:
    """Run celery beat, which triggers idle eviction."""
    from speechfleet.cli import serving

    serving.beat()


@app.command()
def flower(
    host: Annotated[str, Option(help="Beyond loopback, FLOWER_BASIC_AUTH must be set.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 5555,
    config: Config = None,
) -> None:
    """Run Flower, to watch jobs in a browser."""
    from speechfleet.cli import serving

    serving.flower(host, port)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="speechfleet")
    except Exception as error:
        from speechfleet.cli.terminal import exit_status, say
        from speechfleet.contract.errors import FleetError

        if not isinstance(error, FleetError):
            raise
        say(f"Error: {error}")
        sys.exit(exit_status(error))
