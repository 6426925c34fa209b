"""`batch`, `export` and `edit`."""

import logging
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from shlex import quote

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from speechfleet.cli.fields import Arguments, request_fields
from speechfleet.cli.session import Session
from speechfleet.cli.terminal import count_of, emit, printable, say, usage_error
from speechfleet.contract.requests import REQUESTS
from speechfleet.contract.status import BatchStatus

#: When stderr is not a terminal, progress is printed as a line this often.
_LINE_INTERVAL_SECONDS = 10


def run_batch(source: str, out: str, arguments: Arguments) -> int:
    """Run a batch, and return the command's exit status."""
    names = ("redo", "in_flight", "max_line_chars", "max_lines", "speaker_labels")
    options = {name: arguments[name] for name in names}
    for request_type in REQUESTS.values():
        options |= request_fields(request_type, arguments)
    options["formats"] = options.pop("format")
    options["priority"] = arguments["priority"].value
    # --voice sets `voices` for the rows that transcribe, and its last value sets `voice` for the rows that speak.
    options["voice"] = arguments["voices"][-1] if arguments["voices"] else None
    again = "repeat this command without --redo" if options["redo"] else "repeat this command"
    try:
        with Session() as session, printing_batch_log(), ProgressDisplay() as display:
            status = session.batch(source, out, progress=display.show, **options)
    except KeyboardInterrupt:
        say(f"Stopped. The jobs in flight stay with the fleet. To go on, {again}.")
        raise
    emit(_summary(status))
    if status.stale:
        emit(f"{status.stale:,} of the folder's files {'is' if status.stale == 1 else 'are'} stale.\n")
    if status.report:
        emit(f"The failures are in {status.report}\n")
        say(f"To try them again, {again}. Or fix that file, and give it in place of {quote(source)}.")
    return 1 if status.failed else 0


def run_export(folder: Path, out: Path, by: str) -> int:
    """Export a batch's results, and return the command's exit status."""
    from speechfleet.client.batch.export import export

    with printing_batch_log():
        rows, left_out = export(folder, out, by)
    say(f"Wrote {out}: {count_of(rows, by)}.")
    return 1 if left_out else 0


def run_edit(paths: Sequence[Path], replace: Sequence[str], speakers: Sequence[str]) -> int:
    """Correct saved transcripts, and return the command's exit status."""
    from speechfleet.client.batch.editing import edit_saved
    from speechfleet.contract.edits import Edit

    if not (replace or speakers):
        raise usage_error("There is nothing to change. Give --replace OLD=NEW or --speaker OLD=NEW.")
    edit = Edit.parse({"replace": _pairs("--replace", replace), "speakers": _pairs("--speaker", speakers)})
    with printing_batch_log():
        report = edit_saved(paths, edit)
    if not report.transcripts:
        return 1
    for old, new in edit.replace.items():
        if count := report.counts.replace[old]:
            emit(f"Replaced {old!r} with {new!r} {count_of(count, 'time')}.\n")
        else:
            say(f"Warning: {old!r} was not found.")
    for old, new in edit.speakers.items():
        if count := report.counts.speakers[old]:
            emit(f"Renamed {old!r} to {new!r} in {count_of(count, 'segment')}.\n")
        else:
            say(f"Warning: the speaker {old!r} was not found.")
    emit(
        f"Corrected {report.corrected:,} of {count_of(report.transcripts, 'transcript')}, "
        f"and wrote {count_of(report.files_written, 'file')}.\n"
    )
    return 1 if report.failed else 0


def _pairs(option: str, values: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for value in values:
        old, equals, new = (" ".join(each.split()) for each in value.partition("="))
        if not (old and equals):
            raise usage_error(f"{option} takes OLD=NEW, not {value[:100]!r}.")
        if pairs.setdefault(old, new) != new:
            raise usage_error(f"{option} has {old[:100]!r} twice. Give it one new text.")
    return pairs


class ProgressDisplay(Progress):
    """Shows a batch's progress as a bar on a terminal, and as occasional lines anywhere else."""

    def __init__(self) -> None:
        columns = BarColumn(20), TextColumn("{task.description}", markup=False)
        super().__init__(
            *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
        )
        self._bar = self.add_task("", total=None)
        self._printed_at = -math.inf
        self._printed_activity: str | None = None

    def show(self, status: BatchStatus) -> None:
        ended = status.succeeded + status.skipped + status.failed
        line = f"{ended:,} of {status.total:,}"
        if status.failed:
            line += f", {status.failed:,} failed"
        line += _throughput(status)
        if status.seconds_left:
            line += f", {_duration(status.seconds_left)} left"
        if status.activity:
            line += f", {status.activity}"
        self.update(self._bar, description=printable(line), total=status.total, completed=ended)
        is_due = status.seconds > self._printed_at + _LINE_INTERVAL_SECONDS
        if self.disable and (is_due or status.activity != self._printed_activity):
            say(line)
            self._printed_at = status.seconds
            self._printed_activity = status.activity


def _summary(status: BatchStatus) -> str:
    warned = f" ({status.warned:,} with warnings)" if status.warned else ""
    return (
        f"{status.succeeded:,} done{warned}, {status.skipped:,} done before, {status.failed:,} failed, "
        f"of {status.total:,}, in {_duration(status.seconds)}{_throughput(status)}.\n"
    )


def _throughput(status: BatchStatus) -> str:
    if not status.audio_seconds:
        return ""
    hours = status.audio_seconds / 3600
    decimals = 3 if hours < 1 else 1
    return f", {hours:.{decimals}f} hours of audio at {status.audio_seconds / status.seconds:.1f}x real time"


def _duration(seconds: float) -> str:
    whole = math.ceil(seconds)
    return f"{whole // 3600}:{whole // 60 % 60:02}:{whole % 60:02}"


@contextmanager
def printing_batch_log() -> Iterator[None]:
    """Print the batch package's log to stderr, since that is where it reports each row's failure and warnings."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            say(f"{record.levelname.capitalize()}: {record.getMessage()}")

    logger = logging.getLogger("speechfleet.client.batch")
    handler = Handler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
