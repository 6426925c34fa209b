"""A job's folder in storage. Speech has a file for each sentence, and finally the joined file.

No name is written twice, so a worker that has lost its lease can't overwrite a file that the record names.
"""

import hashlib
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from speechfleet.contract.errors import FleetError
from speechfleet.contract.speech import Sentence
from speechfleet.contract.urls import without_secrets
from speechfleet.store.files.joining import joiner_for
from speechfleet.store.files.storage import open_stored, storage_errors, write_stored
from speechfleet.store.jobs.leases import Claim
from speechfleet.store.redis.client import Redis, run_script


def folder_url(storage_url: str, name: str) -> str:
    """The URL of a job's folder. `name` must be 32 hexadecimal digits, or the folder will never be deleted."""
    return f"{storage_url.rstrip('/')}/outputs/{name}/"


class Outputs:
    def __init__(self, redis: Redis, job_id: str, folder: str) -> None:
        self._redis, self._job_id, self._folder = redis, job_id, folder

    @classmethod
    def of(cls, redis: Redis, claim: Claim, storage_url: str) -> Self | None:
        """The job's folder, which is noted in the record before any file is written. None if the lease is lost."""
        job_id, fields = claim.lease.job_id, claim.record.fields
        # The name includes the creation time, since a bare producer or an idempotency key may use a job id again.
        name = hashlib.sha256(f"{fields['created']} {job_id}".encode()).hexdigest()[:32]
        proposal = folder_url(storage_url, name)
        assigned = fields.get("outputs") if "speaks" in fields else None
        folder = assigned or run_script(redis, "assign_outputs", [], claim.lease.model_dump_json(), proposal)
        return cls(redis, job_id, folder) if folder else None

    def save(self, sentence: bytes) -> str:
        url = f"{self._folder}sentences/{uuid.uuid4().hex}"
        write_stored(url, [sentence])
        return url

    def join(self, sentences: Sequence[Sentence]) -> tuple[str, int]:
        """Join the sentences into one file. Returns its URL and size."""
        url = f"{self._folder}speech-{uuid.uuid4().hex[:8]}.{sentences[0].format}"
        return url, write_stored(url, _joined(sentences))

    def save_redacted(self, wav: Iterable[bytes]) -> tuple[str, int]:
        """Write the redacted copy of the job's recording. Returns its URL and size."""
        url = f"{self._folder}redacted-{uuid.uuid4().hex[:8]}.wav"
        return url, write_stored(url, wav)

    def leave(self) -> None:
        """Schedule the deletion of any files that were written after the job was deleted or finished."""
        run_script(self._redis, "delete_late_outputs", [], self._job_id, self._folder)


def read_sentence(sentence: Sentence) -> bytes:
    with storage_errors("read", sentence.url), open_stored(sentence.url) as file:
        data = file.read()
    if len(data) != sentence.bytes:
        raise damaged_file_error(sentence.url)
    return data


def damaged_file_error(url: str) -> FleetError:
    return FleetError("storage_failed", f"{without_secrets(url)} is damaged. Send the job again.")


def _joined(sentences: Sequence[Sentence]) -> Iterator[bytes]:
    joiner = joiner_for(sentences[0].format, sentences[0].sample_rate)
    yield joiner.head(sum(each.samples for each in sentences))
    yield from (joiner.body(read_sentence(each)) for each in sentences)
    yield joiner.tail()
