"""Copying a caller's audio to the fleet's storage."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from redis import RedisError

from speechfleet.contract.errors import FleetUnreachable
from speechfleet.store.connection import Redis
from speechfleet.store.directory import Directory
from speechfleet.store.storage import Uploads, storing


def not_mounted(storage: str) -> FleetUnreachable:
    return FleetUnreachable(
        "storage_failed",
        f"The workers keep audio in {storage}, which this machine doesn't have. "
        "Mount it at that path, or give the workers a storage_url that both can reach.",
    )


def storage_of(directory: Directory) -> str:
    storage = directory.storage_url
    if directory.published and storage.startswith("/") and not Path(storage).is_dir():
        raise not_mounted(storage)
    return storage


@contextmanager
def copying(
    redis: Redis, url: str, file: IO[bytes], name: str, sinks: Sequence[Callable[[bytes], object]]
) -> Iterator[None]:
    """Make the copy, and keep it for as long as the block runs. By then a record must own it, or it goes."""
    uploads = Uploads(redis)
    with uploads.keeping(url):
        try:
            with storing(f"copy {name} to", url.rsplit("/", 3)[0]):
                uploads.put(url, file, name, *sinks)
        except BaseException:
            with suppress(RedisError):
                uploads.delete(url, unfinished=True)
            raise
        yield
