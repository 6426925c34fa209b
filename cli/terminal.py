"""Results to stdout, everything else to stderr, and the exit status."""

import os
import re
import sys

from speechfleet.contract.errors import FleetError, FleetUnreachable, JobFailed, SettingsError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_USAGE_CODES = ("invalid_request", "unknown_unit", "unknown_job", "unknown_worker")


def usage_error(message: str) -> FleetError:
    return FleetError("invalid_request", message)


def exit_status(error: FleetError) -> int:
    if isinstance(error, FleetUnreachable):
        return 3
    is_usage = error.code in _USAGE_CODES and not isinstance(error, JobFailed)
    return 2 if is_usage or isinstance(error, SettingsError) else 1


def printable(text: str) -> str:
    """A file's name or a model's words must not steer the terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def emit(text: str) -> None:
    """In UTF-8 whatever the locale, as the files of `--out` are."""
    try:
        sys.stdout.buffer.write(
            (printable(text) if sys.stdout.isatty() else text).encode(errors="backslashreplace")
        )
        sys.stdout.buffer.flush()
    except OSError as error:
        # What is still buffered would fail again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise SystemExit(1) from None
        raise FleetError("output_failed", f"Can't write the result: {error.strerror}.") from None
