"""`batch` and `export`."""

import logging
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shlex import quote

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from speechfleet.cli.fields import Given, request_fields
from speechfleet.cli.session import Session
from speechfleet.cli.terminal import emit, printable, say
from speechfleet.contract.requests import REQUESTS
from speechfleet.contract.status import BatchStatus

_LINE_SECONDS = 10


def batch(source: str, out: str, given: Given) -> int:
    """Returns the exit status."""
    options = {name: given[name] for name in ("redo", "in_flight", "max_line_chars", "max_lines")}
    for kind in REQUESTS.values():
        options |= request_fields(kind, given)
    options |= {"formats": options.pop("format"), "priority": given["priority"].value}
    options["voice"] = given["voices"][-1] if given["voices"] else None
    again = "repeat this command" + (" without --redo" if options["redo"] else "")
    try:
        with Session() as session, _telling(), _Display() as display:
            status = session.batch(source, out, progress=display.show, **options)
    except KeyboardInterrupt:
        say(f"Stopped. The jobs in flight stay with the fleet. To go on, {again}.")
        raise
    counts = [f"{status.succeeded:,} done" + (f" ({status.warned:,} with warnings)" if status.warned else "")]
    counts += [f"{status.skipped:,} done before", f"{status.failed:,} failed"]
    emit(f"{', '.join(counts)}, of {status.total:,}, in {_span(status.seconds)}{_pace(status)}.\n")
    if status.stale:
        emit(f"{status.stale:,} of the folder's files {'is' if status.stale == 1 else 'are'} stale.\n")
    if status.report:
        emit(f"The failures are in {status.report}\n")
        say(f"To try them again, {again}. Or mend that file, and give it in place of {quote(source)}.")
    return 1 if status.failed else 0


def export(folder: Path, out: Path) -> int:
    """Returns the exit status."""
    from speechfleet.client.batch.export import export

    with _telling():
        rows, left_out = export(folder, out)
    say(f"Wrote {out}: {rows:,} segment{'s' * (rows != 1)}.")
    return 1 if left_out else 0


class _Display(Progress):
    """A bar on a terminal, and a line now and then elsewhere."""

    def __init__(self) -> None:
        columns = BarColumn(20), TextColumn("{task.description}", markup=False)
        super().__init__(
            *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
        )
        self._row = self.add_task("", total=None)
        self._told: tuple[float, str | None] = (-math.inf, None)

    def show(self, status: BatchStatus) -> None:
        ended = status.succeeded + status.skipped + status.failed
        line = f"{ended:,} of {status.total:,}" + (f", {status.failed:,} failed" if status.failed else "")
        line += _pace(status) + (f", {_span(status.seconds_left)} left" if status.seconds_left else "")
        line += f", {status.activity}" if status.activity else ""
        self.update(self._row, description=printable(line), total=status.total, completed=ended)
        if self.disable and (
            status.seconds > self._told[0] + _LINE_SECONDS or status.activity != self._told[1]
        ):
            say(line)
            self._told = status.seconds, status.activity


def _pace(status: BatchStatus) -> str:
    hours, speed = status.audio_seconds / 3600, status.audio_seconds / status.seconds
    return f", {hours:.{3 if hours < 1 else 1}f} hours of audio at {speed:.1f}x real time" if hours else ""


def _span(seconds: float) -> str:
    whole = math.ceil(seconds)
    return f"{whole // 3600}:{whole // 60 % 60:02}:{whole % 60:02}"


@contextmanager
def _telling() -> Iterator[None]:
    """The client logs each row's failure and warnings."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            say(f"{record.levelname.capitalize()}: {record.getMessage()}")

    logger = logging.getLogger("speechfleet.client.batch")
    logger.addHandler(handler := Handler())
    try:
        yield
    finally:
        logger.removeHandler(handler)
