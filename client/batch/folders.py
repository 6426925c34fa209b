"""Telling a folder from a manifest, and listing a folder's input files on disk or in object storage."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from speechfleet.client.batch.file_versions import listed_version, read_version
from speechfleet.client.batch.rows import FileVersion, SourceRow
from speechfleet.contract.errors import FleetError
from speechfleet.store.files.storage import filesystem
from speechfleet.store.files.transfer import input_errors, is_http, local_path

logger = logging.getLogger(__name__)

_AUDIO_EXTENSIONS = (
    "3g2 3ga 3gp aac ac3 aif aifc aiff al alaw amr ape asf au avi awb caf dss eac3 flac flv g722 gsm m2ts "
    "m4a m4b m4v mka mkv mov mp2 mp3 mp4 mpeg mpg mpga mts mulaw oga ogg ogv opus rf64 sln sph spx ts tta "
    "ul ulaw voc w64 wav wave weba webm wma wmv wv"
)
_EXTENSIONS_BY_COLUMN = {
    "audio": _AUDIO_EXTENSIONS.split(),
    "text_file": ["txt", "md", "markdown", "ssml"],
    "payload": ["txt", "md", "json"],
}


def resolve_source(source: str) -> tuple[str, bool]:
    """The full path or URL of a batch's source, and whether the source is a folder."""
    if is_http(source):
        raise FleetError("invalid_request", "A manifest can't be read over HTTP. Download it first.")
    if "://" not in source or source.startswith("file://"):
        path = Path(local_path(source)).absolute()
        # A manifest that is a symlink is not resolved, so its relative paths start from the link's folder.
        source = str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
    try:
        if _is_folder(source):
            return source.rstrip("/") or "/", True
        read_version(source)  # Raises if the manifest is missing or is not a regular file.
    except FleetError as error:
        if error.code == "storage_failed":
            raise
        raise FleetError("invalid_request", error.message) from None
    return source, False


def read_folder(folder: str, column: str, out: Path, is_output: Callable[[str], bool]) -> Iterator[SourceRow]:
    """A row for each file whose extension suits `column`. Hidden files, the output folder and outputs are left out."""
    wanted = {f".{each}" for each in _EXTENSIONS_BY_COLUMN[column]}
    skipped = Counter[str]()
    if column == "payload":
        # A row for a function unit names its file in `text_file`, and the file's content becomes the payload.
        column = "text_file"
    listing = _remote_files(folder) if "://" in folder else _local_files(folder, {os.path.realpath(out)})
    for location, found in listing:
        if isinstance(found, FleetError):
            yield SourceRow(None, {column: location}, fault=found.args)
            continue
        if is_output(location):
            continue
        extension = Path(location).suffix.lower()
        if extension in wanted:
            yield SourceRow(None, {column: location}, version=found)
        else:
            skipped[extension or "no extension"] += 1
    if skipped:
        counts = ", ".join(f"{count:,} with {extension}" for extension, count in skipped.most_common(8))
        logger.warning("Files left out for their names: %s. A manifest can name any file.", counts)


def _is_folder(location: str) -> bool:
    files, path = filesystem(location)
    with input_errors(location):
        return bool(files.isdir(path))


def _local_files(folder: str, avoided: Collection[str]) -> Iterator[tuple[str, FleetError | None]]:
    """Yields each file, and each unreadable folder with its error. Symlinks are followed, except in a cycle."""
    avoided = {*avoided, os.path.realpath(folder)}
    try:
        with input_errors(folder), os.scandir(folder) as found:
            entries = sorted(
                (entry.name, entry.is_dir()) for entry in found if not entry.name.startswith(".")
            )
    except FleetError as error:
        yield folder, error
        return
    for name, is_dir in entries:
        path = f"{folder.rstrip('/')}/{name}"
        if not is_dir:
            yield path, None
        elif os.path.realpath(path) not in avoided:
            yield from _local_files(path, avoided)


def _remote_files(url: str) -> Iterator[tuple[str, FileVersion]]:
    files, path = filesystem(url)
    with input_errors(url):
        entries = files.ls(path, detail=True)
    for entry in sorted(entries, key=lambda each: each["name"]):
        name = entry["name"].rstrip("/")
        leaf = name.rpartition("/")[2]
        # Cloud consoles create a folder as an empty object with the folder's own name.
        is_folder_marker = name.strip("/") == path.strip("/")
        if is_folder_marker or leaf.startswith("."):
            continue
        location = f"{url.rstrip('/')}/{leaf}"
        if entry["type"] == "directory":
            yield from _remote_files(location)
        else:
            yield location, listed_version(entry)
