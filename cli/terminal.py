"""Text from files and stdin, results to stdout, everything else to stderr, and the exit status."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from datetime import datetime
from pathlib import Path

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
    """Escape control codes, so that a file's name or a model's words can't steer the terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def tell_warnings(result: Result, label: str) -> None:
    for warning in all_warnings(result):
        say(f"Warning: {label}: {warning.code}: {warning.message}")


def tell_steps(result: Result, job_id: str, *, to_stdout: bool) -> None:
    """What the job's steps gave, after a result whose format has no place for that."""
    for step in result.then:
        if isinstance(step, Speech):
            say(f"Fetch its audio with: speechfleet jobs wait {job_id} --out FILE")
            continue
        text = step.text if hasattr(step, "text") else step.model_dump_json()
        emit(f"\n{text}\n") if to_stdout else say(text)


def clock(time: float | None) -> str:
    return datetime.fromtimestamp(time).isoformat(" ", "seconds") if time else ""


def given_text(text: str | None, text_file: Path | None, name: str) -> str:
    """A job's text, from the argument that is called `name`, from stdin for `-`, or from --text-file."""
    if (text is None) == (text_file is None):
        raise usage_error(f"Give either a {name} or --text-file.")
    return read_input(text_file or Path("-")) if text is None or text == "-" else text


def read_input(path: Path, max_bytes: int | None = None) -> str:
    """A text file, or stdin for `-`. Without `max_bytes`, it is a job's text and has the limit of one."""
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            return read_text(file, max_bytes) if max_bytes else read_job_text(file, str(path))
    except (OSError, ValueError) as error:
        raise usage_error(f"Can't read {path}: {getattr(error, 'strerror', error)}.") from None


def emit(text: str) -> None:
    """In UTF-8 whatever the locale, as the files of `--out` are."""
    emit_bytes((printable(text) if sys.stdout.isatty() else text).encode(errors="backslashreplace"))


def emit_table(rows: Sequence[Sequence[str]]) -> None:
    rows = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    emit("".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows))


def emit_bytes(data: bytes) -> None:
    try:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except OSError as error:
        # What is still buffered would fail again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise SystemExit(1) from None
        raise FleetError("output_failed", f"Can't write the result: {error.strerror}.") from None
