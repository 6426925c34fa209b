"""Writing a user's file whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from speechfleet.contract.errors import FleetError


@contextmanager
def whole_file(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Raises `output_failed`. A link is followed, and a pipe or a device is written as it is."""
    try:
        if Path(path).exists() and not Path(path).is_file():
            with Path(path).open("wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".speechfleet-{uuid.uuid4().hex[:8]}.part")
        try:
            with draft.open("wb") as file:
                yield file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        if isinstance(error, FleetError):
            raise
        raise FleetError("output_failed", f"Can't write {path}: {error.strerror}.") from None
