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

_MODEL_SUFFIXES = (".bin", ".json", ".pt", ".safetensors")
#: A disk with less free space than this counts as full.
_MIN_FREE_BYTES = 2**20


def conversion_folder(source: Path, cache: Path, recipe: str) -> Path:
    """Where the conversion of `source`, a file or a folder, is kept. It moves when the source's files change."""
    # Resolve symlinks, so that all links to one file share a conversion, whatever their own names are.
    source = source.resolve()
    files = [source]
    if not source.is_file():
        files = sorted(path for path in source.iterdir() if path.suffix in _MODEL_SUFFIXES)
    versions = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return cache / f"{digest(source)}-{recipe}-{digest(versions)}"


def converted(source: Path, cache: Path, recipe: str, convert: Callable[[Path], None]) -> Path:
    """The `conversion_folder`, which `convert` fills unless it exists."""
    folder = conversion_folder(source, cache, recipe)
    stem = folder.name.rpartition("-")[0]
    if folder.is_dir():
        return folder
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f"{stem}.lock"):
        if not folder.is_dir():
            # Remove any half-written conversion that a killed worker left, and those of the source's older versions.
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
        # Raise a full disk as ENOSPC. Converting libraries report it in errors of their own, mostly with no errno.
        if os.strerror(errno.ENOSPC) in str(error) or shutil.disk_usage(draft).free < _MIN_FREE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(draft.parent)) from error
        raise
    for path in draft.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
