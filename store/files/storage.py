"""The fleet's storage, a folder or an fsspec URL: reading, writing, and deleting files when they are due."""

import glob
import hashlib
import logging
import os
import re
import shutil
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal

from redis import RedisError

from speechfleet.contract.errors import FleetError, FleetUnreachable
from speechfleet.contract.urls import without_secrets
from speechfleet.store import keys
from speechfleet.store.redis.client import Redis, run_script

logger = logging.getLogger(__name__)

#: When a new file is synced to disk.
Sync = Literal["now", "later", "never"]

_MAX_NAME_BYTES = 200
#: An upload that no job owns yet is deleted once its producer has stopped renewing it for this long.
_ABANDONED_SECONDS = 12
_RENEW_SECONDS = 2
_RETRY_SECONDS = 60
#: The buffer for a remote file. s3fs's default is 50 MiB.
_BUFFER_BYTES = 5 * 2**20


def filesystem(url: str) -> tuple[Any, str]:
    """The fsspec filesystem for a URL or a path, and the path in it. Characters such as `?` are taken literally."""
    import fsspec

    protocol, found, path = url.partition("://")
    if not found or protocol == "file":
        return fsspec.filesystem("file", auto_mkdir=True), path if found else url
    host, slash, rest = path.partition("/")
    try:
        if protocol == "s3":
            from speechfleet.store.files.s3 import S3

            # Cloudflare R2 refuses a multipart upload whose parts differ in size.
            return S3(use_listings_cache=False, fixed_upload_size=True), path
        # fsspec gets only the host and login, because it would treat `::` and `?` in the path as special.
        files, root = fsspec.url_to_fs(f"{protocol}://{host}/", use_listings_cache=False)
    except (ImportError, ValueError) as error:
        hint = "Install the `s3` extra." if protocol == "s3" else str(error)
        raise FleetUnreachable("storage_failed", f"Can't open {without_secrets(url)}. {hint}") from error
    return files, root.rstrip("/") + slash + rest


def import_filesystem(url: str) -> None:
    """Import a URL's storage library now, instead of later on some thread. A missing one is reported on use."""
    import fsspec

    with suppress(ImportError, ValueError):
        fsspec.get_filesystem_class(url.partition("://")[0] if "://" in url else "file")


def make_folder(storage_url: str) -> None:
    """Create local storage, since a client takes a missing folder to mean that storage is on another machine."""
    if storage_url.startswith("/"):
        Path(storage_url).mkdir(parents=True, exist_ok=True)


def remote_size(url: str) -> int:
    files, path = filesystem(url)
    return files.size(path) or 0


def open_stored(url: str) -> IO[bytes]:
    files, path = filesystem(url)
    file: IO[bytes] = files.open(path, "rb", block_size=_BUFFER_BYTES)
    return file


@contextmanager
def storage_errors(action: str, url: str) -> Iterator[None]:
    """Turn a failure of storage into `storage_failed`."""
    try:
        yield
    except (FleetError, MemoryError):
        raise
    except Exception as error:  # Each storage library has errors of its own.
        reason = str(getattr(error, "strerror", None) or error).partition("?")[0].rstrip(".")
        message = f"Can't {action} {without_secrets(url)}: {reason}."
        raise FleetUnreachable("storage_failed", message) from error


def read_whole(url: str, sha256: str, max_bytes: int) -> bytes | None:
    """A file's contents, or None if the file is missing or doesn't match its SHA-256."""
    with storage_errors("read", url), suppress(FileNotFoundError), open_stored(url) as file:
        data = file.read(max_bytes + 1)
        return data if hashlib.sha256(data).hexdigest() == sha256 else None
    return None


def write_stored(url: str, chunks: Iterable[bytes]) -> int:
    """Write a new file durably. Returns its size."""
    with storage_errors("write", url), creating(url) as file:
        return sum(map(file.write, chunks))


@contextmanager
def creating(url: str, *, sync: Sync = "now") -> Iterator[IO[bytes]]:
    """Open a new file, and sync it on closing, since Redis will name it and a power cut must not lose it.

    With `sync="later"`, the caller must call `sync_stored` before Redis names the file.
    """
    path = _folder_path(url)
    if path is None:
        files, remote_path = filesystem(url)
        with files.open(remote_path, "wb", block_size=_BUFFER_BYTES) as file:
            yield file
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        yield file
        file.flush()
        if sync == "now":
            os.fsync(file.fileno())
        elif sync == "later" and hasattr(os, "posix_fadvise"):
            # DONTNEED starts the write to disk without waiting for it. Pages that are being written stay cached.
            os.posix_fadvise(file.fileno(), 0, _BUFFER_BYTES, os.POSIX_FADV_DONTNEED)


def sync_stored(url: str) -> None:
    """Sync a file created with `sync="later"`. Syncing many files after writing them all saves disk commits."""
    if path := _folder_path(url):
        with storage_errors("write", url):
            descriptor = os.open(path, os.O_WRONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _folder_path(url: str) -> Path | None:
    """A URL's local path, or None if the file is remote."""
    path = url.removeprefix("file://")
    return Path(path) if path != url or "://" not in url else None


class Uploads:
    """Files in storage. Each is owned by a job's record or has a due time for deletion, so none is left for ever."""

    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def new_url(self, storage_url: str, name: str, folder: str = "inputs") -> str:
        """A new URL in storage for a file, which keeps a safe form of the file's name."""
        name = re.sub(r"[\x00-\x1f/\\?\ud800-\udfff]", "_", name).strip()
        name = name.encode()[-_MAX_NAME_BYTES:].decode(errors="ignore")
        return f"{storage_url.rstrip('/')}/{folder}/{uuid.uuid4()}/{name if name.strip('.') else 'audio'}"

    @contextmanager
    def keeping(self, *urls: str) -> Iterator[None]:
        """Keep postponing new files' deletion while they are written and their jobs wait for admission."""
        run_script(self._redis, "set_due", [keys.UPLOADS], *urls, _ABANDONED_SECONDS)
        done = threading.Event()

        def renew() -> None:
            while not done.wait(_RENEW_SECONDS):
                with suppress(RedisError):
                    run_script(self._redis, "postpone_due", [keys.UPLOADS], *urls, _ABANDONED_SECONDS)

        threading.Thread(target=renew, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def take_unowned(self, url: str) -> bool:
        """Take a file for deletion, unless a job owns it. If this returns True, no job can take the file any more."""
        return bool(run_script(self._redis, "take_upload", [], url, 1 + _ABANDONED_SECONDS, _RETRY_SECONDS))

    def delete(self, url: str, *, unfinished: bool = False) -> bool:
        """Delete a file, or else schedule another try. `unfinished` also aborts a multipart upload to it."""
        if not _remove(url, unfinished=unfinished):
            run_script(self._redis, "set_due", [keys.UPLOADS], url, _RETRY_SECONDS)
            return False
        self._redis.zrem(keys.UPLOADS, url)
        return True

    def delete_if_reachable(self, url: str) -> None:
        """Delete a file from a client. If the storage folder is not mounted on this machine, the workers do it."""
        if "://" in url or Path(url.rstrip("/")).parents[1].is_dir():
            self.delete(url)

    def delete_due(self) -> None:
        """Delete the files that are due, until one fails, since each call to unreachable storage may take long."""
        while urls := run_script(self._redis, "take_due", [keys.UPLOADS], _RETRY_SECONDS):
            for url in urls:
                if not _remove(url, unfinished=True):
                    return
                # A worker that has lost its lease may have written to the folder meanwhile, and scheduled it again.
                run_script(self._redis, "drop_taken", [keys.UPLOADS], url)


def _remove(url: str, *, unfinished: bool) -> bool:
    try:
        files, path = filesystem(url)
        with suppress(FileNotFoundError, NotADirectoryError):
            if unfinished and "s3" in files.protocol:
                _abort_uploads(files, path)
            if url.endswith("/"):
                _remove_folder(files, path)
            else:
                _remove_file(files, path)
    except Exception as error:
        logger.warning("Can't delete a stored file yet: %s", type(error).__name__)
        return False
    return True


def _remove_file(files: Any, path: str) -> None:
    with suppress(FileNotFoundError):
        files.rm_file(path)
    if "file" in files.protocol:
        files.rmdir(path.rpartition("/")[0])


def _remove_folder(files: Any, path: str) -> None:
    if not re.search(r"/outputs/[0-9a-f]{32}/(sentences/)?$", path):
        raise ValueError(f"{path} is not a job's folder, so it is not deleted.")
    if "file" in files.protocol:
        shutil.rmtree(path)
        return
    found = files.find(path)
    if found and not glob.has_magic(path):  # `rm` would expand such names as glob patterns.
        with suppress(PermissionError):  # On some servers a bulk delete needs rights on the whole bucket.
            files.rm(found)
        # S3 reports the files that it refused to delete in a 200 response, and s3fs ignores them.
        found = files.find(path)
    for each in found:
        files.rm_file(each)


def _abort_uploads(files: Any, path: str) -> None:
    """Abort unfinished multipart uploads, whose data S3 would keep for ever without listing it."""
    bucket, _, key = path.partition("/")
    with suppress(PermissionError):
        for upload in files.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key).get("Uploads", []):
            files.call_s3(
                "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
            )
