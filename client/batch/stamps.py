"""Telling when each of a manifest's files has changed, with few requests where they are in S3."""

from contextlib import suppress

from speechfleet.client.batch.database import BatchDatabase, pack
from speechfleet.client.batch.folders import remote_stamp, stamp_of
from speechfleet.client.batch.rows import Stamp
from speechfleet.store.files.storage import filesystem

_MAX_REFUSALS = 10


class Stamps:
    """A file in S3 is looked up by listing the page of names that begins with it, which also answers for the rest.

    So a bucket's other files cost no further requests, however many they are.
    """

    def __init__(self, database: BatchDatabase) -> None:
        self._database = database
        database.run(
            "CREATE TEMP TABLE listed (location BLOB PRIMARY KEY, size INTEGER, mark TEXT) WITHOUT ROWID"
        )
        #: The folders that may not be listed.
        self._unlistable: set[str] = set()

    def of(self, location: str) -> Stamp:
        if not (location.startswith("s3://") and location.isprintable()):
            return stamp_of(location)
        if not self._listed(location):
            self._list_from(location)
        return self._listed(location) or stamp_of(location)

    def _listed(self, location: str) -> Stamp | None:
        found = self._database.run(
            "SELECT size, mark FROM listed WHERE location = ?", [pack(location)]
        ).fetchone()
        return Stamp(*found) if found else None

    def _list_from(self, location: str) -> None:
        bucket, _, key = location.removeprefix("s3://").partition("/")
        # A policy may allow listing only under a prefix.
        for prefix in dict.fromkeys(["", key[: key.find("/") + 1], key[: key.rfind("/") + 1]]):
            if (folder := f"{bucket}/{prefix}") in self._unlistable or len(self._unlistable) >= _MAX_REFUSALS:
                continue
            with suppress(OSError):
                before = key[:-1]
                page = filesystem(location)[0].call_s3(
                    "list_objects_v2", Bucket=bucket, Prefix=prefix, StartAfter=before
                )
                for each in page.get("Contents", ()):
                    stamp = remote_stamp(each | {"size": each["Size"]})
                    found = [pack(f"s3://{bucket}/{each['Key']}"), stamp.size, stamp.mark]
                    self._database.run("INSERT OR REPLACE INTO listed VALUES (?, ?, ?)", found)
                return
            self._unlistable.add(folder)
