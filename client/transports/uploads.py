"""Copying a caller's audio to the fleet's storage."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from redis import RedisError

from speechfleet.contract.errors import FleetUnreachable
from speechfleet.store.files.storage import Sync, Uploads, creating, storage_errors
from speechfleet.store.files.transfer import copy_audio
from speechfleet.store.fleet.config import FleetConfig
from speechfleet.store.redis.client import Redis


def not_mounted(storage: str) -> FleetUnreachable:
    return FleetUnreachable(
        "storage_failed",
        f"The workers keep audio in {storage}, which this machine doesn't have. "
        "Mount it at that path, or give the workers a storage_url that both can reach.",
    )


def mounted_storage(fleet_config: FleetConfig) -> str:
    """The fleet's storage URL. Raises if that is a local folder which this machine doesn't have."""
    storage = fleet_config.storage_url
    if fleet_config.published and storage.startswith("/") and not Path(storage).is_dir():
        raise not_mounted(storage)
    return storage


@contextmanager
def uploading(
    redis: Redis, url: str, file: IO[bytes], name: str, sinks: Sequence[Callable[[bytes], object]]
) -> Iterator[None]:
    """Upload a file, and keep cleanup off it during the block. After that it is deleted, unless a record owns it."""
    uploads = Uploads(redis)
    with uploads.keeping(url):
        with deleting_on_failure(uploads, url):
            copy_file(url, file, name, sinks, "now")
        yield


def copy_file(
    url: str, file: IO[bytes], name: str, sinks: Sequence[Callable[[bytes], object]], sync: Sync
) -> None:
    with storage_errors(f"copy {name} to", url.rsplit("/", 3)[0]), creating(url, sync=sync) as copy:
        copy_audio(file, name, copy.write, *sinks)


@contextmanager
def deleting_on_failure(uploads: Uploads, url: str) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(RedisError):
            uploads.delete(url, unfinished=True)
        raise


class StreamedUpload:
    """An upload that is written to storage as it arrives, before its job's fields are known. A job then adopts it."""

    def __init__(self, redis: Redis, fleet_config: FleetConfig, name: str) -> None:
        self._uploads = Uploads(redis)
        self.name = name
        self.url = self._uploads.new_url(mounted_storage(fleet_config), name)
        self._lock = threading.Lock()
        self._keeping = ExitStack()
        self._writing = ExitStack()
        self._keeping.enter_context(self._uploads.keeping(self.url))
        self._file: IO[bytes] | None = None

    def write(self, chunk: bytes, *, last: bool = False) -> None:
        with self._lock, storage_errors(f"copy {self.name} to", self.url.rsplit("/", 3)[0]):
            self._file = self._file or self._writing.enter_context(creating(self.url))
            self._file.write(chunk)
            if last:
                self._writing.close()

    def close(self) -> None:
        """Close the upload, and delete it unless a job has adopted it."""
        with self._lock, self._keeping, suppress(RedisError):
            with suppress(FleetUnreachable), storage_errors("close", self.url):
                self._writing.close()
            if self._uploads.take_unowned(self.url):
                self._uploads.delete(self.url, unfinished=True)
