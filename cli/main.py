"""The program's entry point, and the declarations of the commands that send no job."""

import gc
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from speechfleet.cli import evaluate_command, job_commands, result_commands
from speechfleet.cli.options import (
    AsJson,
    Config,
    Day,
    JobId,
    JobIds,
    State,
    VoiceName,
)

app = typer.Typer(
    help="A Celery worker fleet for speech models.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# `add_typer` would list these commands last in `--help`, and they belong first.
for commands in (job_commands, evaluate_command, result_commands):
    app.registered_commands += commands.app.registered_commands
jobs_app = typer.Typer(
    help="Look at jobs, and cancel, retry or delete them.", no_args_is_help=True, rich_markup_mode=None
)
app.add_typer(jobs_app, name="jobs")
voices_app = typer.Typer(help="Enrol, list and remove voices.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(voices_app, name="voices")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("speechfleet"))
        raise typer.Exit


@app.callback()
def _options(
    config: Config = None,
    version: Annotated[bool, Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


@voices_app.command("add")
def add_voice(
    name: VoiceName,
    audio: Annotated[
        str, Argument(metavar="AUDIO", help="2 to 60 s of one person speaking: a file, a URL, or -.")
    ],
    config: Config = None,
) -> None:
    """Enrol a voice, or replace it."""
    from speechfleet.cli import voices

    voices.add(name, audio)


@voices_app.command("list")
def list_voices(as_json: AsJson = False, config: Config = None) -> None:
    """List the built-in and the enrolled voices."""
    from speechfleet.cli import voices

    voices.list_voices(as_json=as_json)


@voices_app.command("remove")
def remove_voice(name: VoiceName, config: Config = None) -> None:
    """Delete a voice, and all that was derived from it."""
    from speechfleet.cli import voices

    voices.remove(name)


@voices_app.command("export")
def export_voice(
    name: VoiceName, file: Annotated[Path, Argument(metavar="FILE")], config: Config = None
) -> None:
    """Write an enrolled voice to a ZIP file."""
    from speechfleet.cli import voices

    voices.export(name, file)


@voices_app.command("import")
def import_voice(
    file: Annotated[str, Argument(metavar="FILE")],
    name: Annotated[str | None, Option(help="[default: the name in the file]")] = None,
    config: Config = None,
) -> None:
    """Enrol an exported voice."""
    from speechfleet.cli import voices

    voices.import_(file, name)


@jobs_app.command("list")
def list_jobs(
    state: Annotated[State | None, Option(case_sensitive=False, help="Only jobs in this state.")] = None,
    unit: Annotated[str | None, Option(help="Only this unit's.")] = None,
    limit: Annotated[int, Option(metavar="N", help="List at most this many.")] = 1000,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """List jobs, the newest first."""
    from speechfleet.cli import jobs

    jobs.list_jobs(state.value if state else None, unit, limit, as_json=as_json)


@jobs_app.command()
def show(job_id: JobId, as_json: AsJson = False, config: Config = None) -> None:
    """Show a job's state, and its result or error."""
    from speechfleet.cli import jobs

    jobs.show_job(job_id, as_json=as_json)


@jobs_app.command()
def wait(
    job_id: JobId,
    timeout: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="Give up after this long.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Save the job's audio here.")] = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Wait for a job to end, and print its result."""
    from speechfleet.cli import jobs

    jobs.wait_for_job(job_id, timeout, out, as_json=as_json)


@jobs_app.command()
def cancel(
    job_ids: Annotated[list[str] | None, Argument(metavar="[ID]...")] = None,
    every: Annotated[bool, Option("--all", help="Every job that waits or runs.")] = False,
    unit: Annotated[str | None, Option(help="With --all, only this unit's.")] = None,
    config: Config = None,
) -> None:
    """Cancel jobs that wait or run."""
    from speechfleet.cli import jobs

    if every == bool(job_ids) or (unit is not None and not every):
        raise typer.BadParameter("give either ids or --all. --unit goes with --all.")
    if job_ids:
        raise typer.Exit(jobs.change_jobs(job_ids, jobs.cancel))
    jobs.cancel_all(unit)


@jobs_app.command()
def retry(job_ids: JobIds, config: Config = None) -> None:
    """Queue failed or cancelled jobs again. They keep their ids and their finished parts."""
    from speechfleet.cli import jobs

    raise typer.Exit(jobs.change_jobs(job_ids, jobs.retry))


@jobs_app.command()
def delete(job_ids: JobIds, config: Config = None) -> None:
    """Erase jobs: their records, results and files."""
    from speechfleet.cli import jobs

    raise typer.Exit(jobs.change_jobs(job_ids, jobs.delete))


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
def usage(since: Day = None, until: Day = None, as_json: AsJson = False, config: Config = None) -> None:
    """Show what each key has used, by unit and day."""
    from speechfleet.cli.usage import show_usage

    show_usage(since, until, as_json=as_json)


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
    from speechfleet.cli.evict import run_evict

    run_evict(unit, worker, hold, timeout)


@app.command()
def up(config: Config = None) -> None:
    """Run a fleet here, until Ctrl-C.

    It starts Redis if no redis_url is set, a worker for each device, beat, the gateway and Flower.
    """
    from speechfleet.cli.up import run_up

    run_up()


@app.command()
def worker(
    name: Annotated[str | None, Option(help="[default: the host's name and the process id]")] = None,
    units: Annotated[str | None, Option(metavar="A,B", help="Serve only these. [default: all]")] = None,
    config: Config = None,
) -> None:
    """Run one worker."""
    from speechfleet.cli import servers

    servers.worker(name, units)


@app.command()
def beat(config: Config = None) -> None:
    """Run celery beat, which triggers idle eviction."""
    from speechfleet.cli import servers

    servers.beat()


@app.command()
def gateway(
    host: Annotated[
        str | None, Option(help="Beyond loopback, keys must be set. [default: 127.0.0.1]")
    ] = None,
    port: Annotated[int | None, Option(min=0, max=65535, help="[default: 8470]")] = None,
    processes: Annotated[int | None, Option(min=1, help="Each can use one core. [default: 1]")] = None,
    config: Config = None,
) -> None:
    """Serve OpenAI's API, live transcription and the page."""
    from speechfleet.cli import servers

    servers.gateway(host, port, processes)


@app.command()
def wyoming(
    host: Annotated[
        str, Option(help="Wyoming has no keys, so give only an address of a network you trust.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 10_300,
    unit: Annotated[str | None, Option(help="The unit that transcribes. [default: asr]")] = None,
    voice: Annotated[str | None, Option(help="For a request that names none. [default: that of tts]")] = None,
    config: Config = None,
) -> None:
    """Serve transcription and speech to Home Assistant."""
    from speechfleet.cli import servers

    servers.wyoming(host, port, unit, voice)


@app.command()
def flower(
    host: Annotated[str, Option(help="Beyond loopback, FLOWER_BASIC_AUTH must be set.")] = "127.0.0.1",
    port: Annotated[int | None, Option(min=1, max=65535, help="[default: 5555]")] = None,
    config: Config = None,
) -> None:
    """Run Flower, to watch jobs in a browser."""
    from speechfleet.cli import servers

    servers.flower(host, port)


@app.command()
def doctor(as_json: AsJson = False, config: Config = None) -> None:
    """Check Redis, workers, beat, queues, storage, devices and models."""
    from speechfleet.cli import doctor

    raise typer.Exit(doctor.doctor(as_json=as_json))


@app.command()
def pull(
    units: Annotated[list[str] | None, Argument(metavar="[UNIT]...", help="[default: all]")] = None,
    config: Config = None,
) -> None:
    """Download and convert models ahead of their first job."""
    from speechfleet.cli import doctor

    raise typer.Exit(doctor.pull(units or []))


def main() -> None:
    # Imports make many objects and no garbage, so collecting at the default threshold would only slow the start.
    gc.set_threshold(50_000)
    # SIGTERM raises KeyboardInterrupt too, so that a terminated command cancels its jobs as after Ctrl-C.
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
    finally:
        # Freezing skips the garbage collection at exit, which would scan every imported module.
        gc.freeze()
