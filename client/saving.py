"""Writing a user's output files atomically, so that a crash never leaves half of one."""

# os.path is used here because pathlib's overhead is more than the time to write a small file.
# ruff: noqa: PTH103, PTH105, PTH108, PTH110, PTH113, PTH120, PTH123

import hashlib
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from speechfleet.contract.errors import FleetError


def make_output_folder(out: Path) -> None:
    """Create the output folder, and check it before any job is sent."""
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        reason = error.strerror
    else:
        reason = None if os.access(out, os.W_OK) else "you may not write in it"
    if reason:
        raise FleetError("invalid_request", f"Can't use {out} as the folder for the outputs: {reason}.")


@contextmanager
def atomic_write(path: str | os.PathLike[str], *, is_only_writer: bool = False) -> Iterator[IO[bytes]]:
    """Write to a temporary file, and rename it at the end. A pipe or a device is written directly.

    With `is_only_writer` the temporary name is fixed, so it replaces any file that a killed run left behind.
    An error is raised as `output_failed`.
    """
    try:
        target = os.fspath(path).rstrip("/") or "/"
        if _is_special(target):
            if os.path.exists(target) and not os.path.isfile(target):
                with open(target, "wb") as file:
                    yield file
                return
            target = os.path.realpath(target)
        folder, slash, name = target.rpartition("/")
        tag = hashlib.sha256(os.fsencode(name)).hexdigest() if is_only_writer else uuid.uuid4().hex
        temporary = f"{folder}{slash}.speechfleet-{tag[:8]}.part"
        try:
            with _create(temporary) as file:
                yield file
            os.replace(temporary, target)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary)
            raise
    except UnicodeEncodeError:
        raise FleetError("output_failed", f"Can't write {path}: no file can have that name.") from None
    except OSError as error:
        if isinstance(error, FleetError):
            raise
        raise FleetError("output_failed", f"Can't write {path}: {error.strerror}.") from None


def _is_special(path: str) -> bool:
    """Whether the path exists and is not a regular file: a symlink, a pipe or a device."""
    try:
        return not stat.S_ISREG(os.lstat(path).st_mode)
    except OSError:
        return False


def _create(path: str) -> IO[bytes]:
    try:
        return open(path, "wb")
    except FileNotFoundError:
        os.makedirs(os.path.realpath(os.path.dirname(path)), exist_ok=True)
        return open(path, "wb")
