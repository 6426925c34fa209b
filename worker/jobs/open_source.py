"""What all open jobs with a recording share: its file, the cipher that is derived from it, and its redacted copy."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

from speechfleet.contract.requests import AudioRequest, TranscribeRequest
from speechfleet.contract.results import JobWarning, Result, Transcript
from speechfleet.contract.settings import Settings
from speechfleet.contract.urls import without_secrets
from speechfleet.store.files.input_roots import is_within
from speechfleet.store.files.outputs import Outputs
from speechfleet.store.jobs.leases import Claim
from speechfleet.store.jobs.parts import Parts
from speechfleet.store.redis.client import Redis
from speechfleet.worker.audio.bleeping import bleeped_wav
from speechfleet.worker.audio.decoding.tracks import with_track
from speechfleet.worker.audio.parts import expected_parts
from speechfleet.worker.audio.source import Source
from speechfleet.worker.jobs.errors import StorageMismatch, naming_missing_extra, refusal_error
from speechfleet.worker.jobs.inputs import AudioInput
from speechfleet.worker.jobs.open_job import OpenJob
from speechfleet.worker.jobs.part import Part
from speechfleet.worker.jobs.plan import JobPlan
from speechfleet.worker.jobs.postponed import Postponed
from speechfleet.worker.jobs.time_limits import load_limit, long_limit
from speechfleet.worker.text.redaction.muting import spans_to_mute

T = TypeVar("T")


class OpenSource(OpenJob):
    def __init__(self, plan: JobPlan, settings: Settings, redis: Redis) -> None:
        super().__init__(plan, settings, redis)
        assert isinstance(plan.step_request, AudioRequest)
        self._request = plan.step_request
        self._input = AudioInput(self._request.audio, [*settings.input_roots, settings.storage])
        self._files = ExitStack()
        # `_open_source` sets the next three fields.
        self._source: Source | None = None
        self._warnings: list[JobWarning] = []
        self._cipher: Any = None

    def encrypt(self, values: list[Any]) -> list[Any]:
        return list(map(self._cipher.encrypt, values)) if self._cipher else values

    def decrypt(self, saved: Sequence[Any]) -> Sequence[Any]:
        return list(map(self._cipher.decrypt, saved)) if self._cipher else saved

    def with_files(self, part: Part, result: Result) -> Result:
        request = self._request
        if not (self.plan.ends_step and isinstance(request, TranscribeRequest) and request.redact_audio):
            return result
        assert isinstance(result, Transcript)
        assert self._source
        if (outputs := Outputs.of(self._redis, part.claim, self._settings.storage)) is None:
            raise refusal_error("lost")
        part.resources.callback(outputs.leave)
        wav = bleeped_wav(self._source, spans_to_mute(result), beeps=request.redact_audio == "beep")
        limit = long_limit(self._settings.units[part.unit], expected_parts(result.duration))
        url, size = part.run_slow(lambda: outputs.save_redacted(wav), limit)
        return result.model_copy(update={"audio": url, "bytes": size})

    def abandon(self) -> None:
        self._input.abandon()

    def close(self) -> None:
        self._files.close()

    def _run_opening(self, part: Part, opening: Callable[[], T]) -> T:
        """Run work that opens the recording, and so may wait for a download."""
        self._input.check_server()
        return part.run_slow(opening, load_limit(self._settings.units[part.unit]), self._input.waits_for)

    def _open_source(self, claim: Claim, files: ExitStack) -> Source:
        request = self._request
        self._check_storage()
        source = replace(files.enter_context(self._input.open()), seconds=claim.record.seconds or 0)
        source, self._warnings = with_track(source, request.track, getattr(request, "language", None))
        if self.plan.is_encrypted:
            with naming_missing_extra():
                from speechfleet.worker.jobs.encryption import RecordingCipher
            self._cipher = RecordingCipher(source, claim.lease.job_id)
        self._source = source
        return source

    def _earlier_result(self, claim: Claim) -> str:
        """What the transcription's unit before this one has passed on, as JSON."""
        if (found := Parts(self._redis).earlier(claim.lease.job_id)) is None:
            raise Postponed  # The job has ended, or Redis has lost writes.
        return found

    def _check_storage(self) -> None:
        upload = self.plan.spec.upload
        if upload and not is_within(upload, self._input.roots):
            theirs = without_secrets(upload.rsplit("/", 3)[0])
            own = without_secrets(self._settings.storage)
            raise StorageMismatch(
                "storage_failed", f"The audio is in {theirs}, and the worker's storage_url is {own}."
            )
