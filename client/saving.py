"""Writing a user's files, each whole or not at all."""

# For a small file, pathlib takes longer than the writing.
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


def make_folder(out: Path) -> None:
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
def whole_file(path: str | os.PathLike[str], *, alone: bool = False) -> Iterator[IO[bytes]]:
    """Write to a draft, and rename it at the end. A pipe or a device is written directly. Raises `output_failed`.

    With `alone`, there is no other writer, so the draft has a fixed name and replaces one that a killed run left.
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
        mark = hashlib.sha256(os.fsencode(name)).hexdigest() if alone else uuid.uuid4().hex
        draft = f"{folder}{slash}.speechfleet-{mark[:8]}.part"
        try:
            with _create(draft) as file:
                yield file
            os.replace(draft, target)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft)
            raise
    except UnicodeEncodeError:
        raise FleetError("output_failed", f"Can't write {path}: no file can have that name.") from None
    except OSError as error:
        if isinstance(error, FleetError):
            raise
        raise FleetError("output_failed", f"Can't write {path}: {error.strerror}.") from None


def _is_special(path: str) -> bool:
    """Whether something other than a plain file is there, such as a link or a pipe."""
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
