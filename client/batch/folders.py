"""A batch's files on disk or in object storage: listing them, and telling when one has changed."""

import logging
import os
import stat
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from speechfleet.client.batch.rows import Row, Stamp
from speechfleet.contract.errors import FleetError
from speechfleet.store.files.storage import filesystem
from speechfleet.store.files.transfer import input_errors, is_http

logger = logging.getLogger(__name__)

_SOUND = (
    "3g2 3ga 3gp aac ac3 aif aifc aiff al alaw amr ape asf au avi awb caf dss eac3 flac flv g722 gsm m2ts "
    "m4a m4b m4v mka mkv mov mp2 mp3 mp4 mpeg mpg mpga mts mulaw oga ogg ogv opus rf64 sln sph spx ts tta "
    "ul ulaw voc w64 wav wave weba webm wma wmv wv"
)
_EXTENSIONS = {
    "audio": _SOUND.split(),
    "text_file": ["txt", "md", "markdown", "ssml"],
    "payload": ["txt", "md", "json"],
}


def is_folder(location: str) -> bool:
    if is_http(location):
        return False
    files, path = filesystem(location)
    with input_errors(location):
        return bool(files.isdir(path))


def stamp_of(location: str) -> Stamp:
    if is_http(location):
        return Stamp(0, "")
    with input_errors(location):
        if "://" in location:
            files, path = filesystem(location)
            return remote_stamp(files.info(path))
        found = os.stat(location)  # noqa: PTH116  (twice as fast)
    if not stat.S_ISREG(found.st_mode):
        raise FleetError("bad_audio", f"{location} is not a file.")
    return Stamp(found.st_size, str(found.st_mtime_ns))


def read_folder(folder: str, column: str, out: Path) -> Iterator[Row]:
    """Its sound for `audio`, its texts for `text_file`, and also its JSON for `payload`.

    Hidden files and the folder `out` are left out.
    """
    wanted, others = {f".{each}" for each in _EXTENSIONS[column]}, Counter[str]()
    column = "text_file" if column == "payload" else column
    listing = _remote_files(folder) if "://" in folder else _local_files(folder, {os.path.realpath(out)})
    for location, found in listing:
        if isinstance(found, FleetError):
            yield Row(None, {column: location}, fault=found.args)
        elif (extension := Path(location).suffix.lower()) in wanted:
            yield Row(None, {column: location}, stamp=found)
        else:
            others[extension or "no extension"] += 1
    if others:
        kinds = ", ".join(f"{count:,} with {extension}" for extension, count in others.most_common(8))
        logger.warning("Files left out for their names: %s. A manifest can name any file.", kinds)


def _local_files(folder: str, avoided: Collection[str]) -> Iterator[tuple[str, FleetError | None]]:
    """Links are followed, but not in a circle."""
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


def _remote_files(url: str) -> Iterator[tuple[str, Stamp]]:
    files, path = filesystem(url)
    with input_errors(url):
        entries = files.ls(path, detail=True)
    for entry in sorted(entries, key=lambda each: each["name"]):
        name = entry["name"].rstrip("/")
        # Consoles make a folder as an empty object with the folder's own name.
        if name.strip("/") != path.strip("/") and not (leaf := name.rpartition("/")[2]).startswith("."):
            location = f"{url.rstrip('/')}/{leaf}"
            yield from (
                _remote_files(location) if entry["type"] == "directory" else [(location, remote_stamp(entry))]
            )


def remote_stamp(entry: Mapping[str, Any]) -> Stamp:
    marks = (entry.get(name) for name in ("ETag", "etag", "LastModified", "mtime", "updated"))
    return Stamp(entry.get("size") or 0, str(next(filter(None, marks), "")))
