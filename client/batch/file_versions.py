"""Reading the size and modification time of a batch's input files, by which it detects that one has changed."""

import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from speechfleet.client.batch.database import BatchDatabase, encode_name
from speechfleet.client.batch.rows import FileVersion
from speechfleet.contract.errors import FleetError
from speechfleet.store.files.storage import filesystem
from speechfleet.store.files.transfer import input_errors, is_http

#: After S3 has denied this many listings, files are looked up one at a time.
_MAX_DENIED_LISTINGS = 10


def read_version(location: str) -> FileVersion:
    """A file's size and modification time or ETag. An HTTP URL is not fetched, so it never counts as changed."""
    if is_http(location):
        return FileVersion(0, "")
    with input_errors(location):
        if "://" in location:
            files, path = filesystem(location)
            return listed_version(files.info(path))
        status = os.stat(location)  # noqa: PTH116  (twice as fast as pathlib)
    if not stat.S_ISREG(status.st_mode):
        raise FleetError("bad_audio", f"{location} is not a file.")
    return FileVersion(status.st_size, str(status.st_mtime_ns))


def listed_version(entry: Mapping[str, Any]) -> FileVersion:
    """A file's size and ETag or modification time from an fsspec listing, whose keys vary by object store."""
    tags = (entry.get(name) for name in ("ETag", "etag", "LastModified", "mtime", "updated"))
    return FileVersion(entry.get("size") or 0, str(next(filter(None, tags), "")))


class FileVersions:
    """Looks up the versions of a manifest's files, with few requests for files in S3.

    An S3 lookup lists and caches one page of keys from the wanted key on, which usually covers the next rows too.
    The bucket's unrelated files cost no further requests, however many there are.
    """

    def __init__(self, database: BatchDatabase) -> None:
        self._database = database
        database.execute(
            "CREATE TEMP TABLE listed (location BLOB PRIMARY KEY, size INTEGER, mark TEXT) WITHOUT ROWID"
        )
        self._denied_folders: set[str] = set()

    def of(self, location: str) -> FileVersion:
        if not (location.startswith("s3://") and location.isprintable()):
            return read_version(location)
        if not self._cached(location):
            self._list_from(location)
        return self._cached(location) or read_version(location)

    def _cached(self, location: str) -> FileVersion | None:
        query = "SELECT size, mark FROM listed WHERE location = ?"
        found = self._database.execute(query, [encode_name(location)]).fetchone()
        return FileVersion(*found) if found else None

    def _list_from(self, location: str) -> None:
        bucket, _, key = location.removeprefix("s3://").partition("/")
        # An IAM policy may allow listing only under a prefix, so try the bucket, the top folder and the key's folder.
        for prefix in dict.fromkeys(["", key[: key.find("/") + 1], key[: key.rfind("/") + 1]]):
            folder = f"{bucket}/{prefix}"
            if folder in self._denied_folders or len(self._denied_folders) >= _MAX_DENIED_LISTINGS:
                continue
            with suppress(OSError):
                s3, _ = filesystem(location)
                page = s3.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, StartAfter=key[:-1])
                for entry in page.get("Contents", ()):
                    version = listed_version(entry | {"size": entry["Size"]})
                    url = encode_name(f"s3://{bucket}/{entry['Key']}")
                    self._database.execute(
                        "INSERT OR REPLACE INTO listed VALUES (?, ?, ?)", [url, version.size, version.tag]
                    )
                return
            self._denied_folders.add(folder)
