"""Writing a user's files, each whole or not at all."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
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
        if Path(path).exists() and not Path(path).is_file():
            with Path(path).open("wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        mark = hashlib.sha256(os.fsencode(target.name)).hexdigest() if alone else uuid.uuid4().hex
        draft = target.with_name(f".speechfleet-{mark[:8]}.part")
        try:
            with draft.open("wb") as file:
                yield file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except UnicodeEncodeError:
        raise FleetError("output_failed", f"Can't write {path}: no file can have that name.") from None
    except OSError as error:
        if isinstance(error, FleetError):
            raise
        raise FleetError("output_failed", f"Can't write {path}: {error.strerror}.") from None
