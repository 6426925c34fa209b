"""Audio that clients copy for the workers, in a folder or behind an fsspec URL."""

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from redis import RedisError

from speechfleet.contract.errors import FleetUnreachable
from speechfleet.store import keys
from speechfleet.store.connection import Redis, run_script, without_secrets
from speechfleet.store.transfer import copy_audio

logger = logging.getLogger(__name__)

_MAX_NAME_BYTES = 200
#: A copy that no job owns yet is deleted once its producer has been silent for this long.
_ABANDONED_SECONDS = 12
_RENEW_SECONDS = 2
_RETRY_SECONDS = 3_600


def filesystem(url: str) -> tuple[Any, str]:
    """The fsspec filesystem for a URL or a path, and the path in it. No character of a name is special."""
    import fsspec

    protocol, found, path = url.partition("://")
    if not found or protocol == "file":
        return fsspec.filesystem("file", auto_mkdir=True), path if found else url
    try:
        return fsspec.filesystem(protocol), path
    except (ImportError, ValueError) as error:
        hint = "Install the `s3` extra." if protocol == "s3" else str(error)
        raise FleetUnreachable("storage_failed", f"Can't open {without_secrets(url)}. {hint}") from error


class Uploads:
    """Each copy has a folder of its own, so that it keeps its name. A job or a due date always owns it."""

    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def place(self, storage_url: str, job_id: str, name: str) -> str:
        name = re.sub(r"[\x00-\x1f/\\?\ud800-\udfff]", "_", name).strip()
        name = name.encode()[-_MAX_NAME_BYTES:].decode(errors="ignore")
        return f"{storage_url.rstrip('/')}/inputs/{job_id}/{name if name.strip('.') else 'audio'}"

    @contextmanager
    def keeping(self, url: str) -> Iterator[None]:
        """Own a copy while it is made and waits for admission."""
        run_script(self._redis, "set_due", [keys.UPLOADS], url, _ABANDONED_SECONDS)
        done = threading.Event()

        def renew() -> None:
            while not done.wait(_RENEW_SECONDS):
                with suppress(RedisError):
                    run_script(self._redis, "put_off_due", [keys.UPLOADS], url, _ABANDONED_SECONDS)

        threading.Thread(target=renew, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def put(self, url: str, audio: IO[bytes], name: str) -> None:
        files, path = filesystem(url)
        with files.open(path, "wb") as copy:
            copy_audio(audio, copy, name)
            if "file" in files.protocol:
                # Redis will soon say that the job is accepted, and a power cut must not take its audio.
                copy.flush()
                os.fsync(copy.fileno())

    def delete(self, url: str) -> None:
        """A file that can't be deleted now is tried again later."""
        try:
            files, path = filesystem(url)
            with suppress(FileNotFoundError, NotADirectoryError):
                files.rm_file(path)
                if "file" in files.protocol:
                    files.rmdir(path.rpartition("/")[0])
        except Exception as error:
            logger.warning("Can't delete a copied input yet: %s", type(error).__name__)
            run_script(self._redis, "set_due", [keys.UPLOADS], url, _RETRY_SECONDS)
        else:
            self._redis.zrem(keys.UPLOADS, url)

    def delete_due(self) -> None:
        for url in run_script(self._redis, "take_due", [keys.UPLOADS], _RETRY_SECONDS):
            self.delete(url)
