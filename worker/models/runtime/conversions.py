"""Converting a model once, however many workers ask at the same moment."""

import errno
import hashlib
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from speechfleet.worker.residency.probes import uncounted

logger = logging.getLogger(__name__)

_MODEL_FILES = (".bin", ".json", ".pt", ".safetensors")
_FULL_BYTES = 2**20


def converted(source: Path, cache: Path, recipe: str, convert: Callable[[Path], None]) -> Path:
    """The folder that `convert` filled from `source`, a file or a folder. It is made again when that changes."""
    files = (
        [source]
        if source.is_file()
        else sorted(path for path in source.iterdir() if path.suffix in _MODEL_FILES)
    )
    stem = f"{_digest(source.resolve())}-{recipe}"
    folder = cache / f"{stem}-{_digest([(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files])}"
    if folder.is_dir():
        return folder
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f"{stem}.lock"):
        if not folder.is_dir():
            # What a killed worker left half done, and what was made from the source's older files.
            for stale in cache.glob(f"{stem}-*"):
                shutil.rmtree(stale)
            logger.info("Converting %s to %s, once", source, recipe)
            draft = cache / f"{stem}-draft"
            try:
                with uncounted():
                    _fill(draft, convert)
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return folder


def _fill(draft: Path, convert: Callable[[Path], None]) -> None:
    draft.mkdir()
    try:
        convert(draft)
    except Exception as error:
        # The converters report a full disk in errors of their own, most of them with no errno.
        if os.strerror(errno.ENOSPC) in str(error) or shutil.disk_usage(draft).free < _FULL_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(draft.parent)) from error
        raise
    for path in draft.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
