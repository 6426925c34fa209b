"""A command's input and output: reading files and stdin, `emit` for stdout, `say` for stderr, and exit statuses."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel

from speechfleet.contract.errors import FleetError, FleetUnreachable, JobFailed, SettingsError
from speechfleet.contract.results import Result, Speech, all_warnings
from speechfleet.host.text_files import read_job_text, read_text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_USAGE_CODES = (
    "invalid_request",
    "unknown_unit",
    "unknown_voice",
    "unknown_job",
    "unknown_worker",
    "invalid_api_key",
    "forbidden",
)


def usage_error(message: str) -> FleetError:
    return FleetError("invalid_request", message)


def exit_status(error: FleetError) -> int:
    if isinstance(error, FleetUnreachable):
        return 3
    is_usage = error.code in _USAGE_CODES and not isinstance(error, JobFailed)
    return 2 if is_usage or isinstance(error, SettingsError) else 1


def printable(text: str) -> str:
    """Escape control codes, so that a file's name or a model's words can't inject terminal commands."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def print_warnings(result: Result, label: str) -> None:
    for warning in all_warnings(result):
        say(f"Warning: {label}: {warning.code}: {warning.message}")


def print_steps(result: Result, job_id: str, *, to_stdout: bool) -> None:
    """Print the results of a job's steps, for an output format that has no place for them."""
    for step in result.then:
        if isinstance(step, Speech):
            say(f"Fetch its audio with: speechfleet jobs wait {job_id} --out FILE")
            continue
        text = step.text if hasattr(step, "text") else step.model_dump_json()
        if to_stdout:
            emit(f"\n{text}\n")
        else:
            say(text)


def count_of(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_time(time: float | None) -> str:
    return datetime.fromtimestamp(time).isoformat(" ", "seconds") if time else ""


def text_argument(text: str | None, text_file: Path | None, name: str) -> str:
    """A job's text, from the argument that is called `name`, from stdin for `-`, or from --text-file."""
    if (text is None) == (text_file is None):
        raise usage_error(f"Give either a {name} or --text-file.")
    return read_input(text_file or Path("-")) if text is None or text == "-" else text


def read_input(path: Path, max_bytes: int | None = None) -> str:
    """Read a text file, or stdin for `-`. Without `max_bytes`, the limit is that of a job's text."""
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            return read_text(file, max_bytes) if max_bytes else read_job_text(file, str(path))
    except (OSError, ValueError) as error:
        raise usage_error(f"Can't read {path}: {getattr(error, 'strerror', error)}.") from None


def emit(text: str) -> None:
    """Write to stdout in UTF-8 whatever the locale, so that piped output matches the files of `--out`."""
    if sys.stdout.isatty():
        text = printable(text)
    emit_bytes(text.encode(errors="backslashreplace"))


def emit_json_list(models: Iterable[BaseModel], exclude: set[str] | None = None) -> None:
    emit(f"[{','.join(each.model_dump_json(exclude=exclude) for each in models)}]\n")


def emit_table(rows: Sequence[Sequence[str]]) -> None:
    rows = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    emit("".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows))


def emit_bytes(data: bytes) -> None:
    try:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except OSError as error:
        # Point stdout at /dev/null, or Python's flush of the remaining buffer would fail again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise SystemExit(1) from None
        raise FleetError("output_failed", f"Can't write the result: {error.strerror}.") from None
