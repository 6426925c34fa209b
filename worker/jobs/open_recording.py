"""An open job that hears a recording."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from speechfleet.contract.requests import AudioRequest, DiarizeRequest, TranscribeRequest
from speechfleet.contract.results import JobWarning
from speechfleet.contract.settings import Settings
from speechfleet.store.files.input_roots import is_within
from speechfleet.store.files.transfer import is_http
from speechfleet.store.jobs.leases import Claim
from speechfleet.store.jobs.parts import Parts
from speechfleet.store.redis.client import Redis, without_secrets
from speechfleet.worker.audio.decoding.length import count_channels
from speechfleet.worker.audio.decoding.tracks import with_track
from speechfleet.worker.audio.parts import PartReader, expected_parts
from speechfleet.worker.audio.speaker import FoundSpeakers, Speaker
from speechfleet.worker.jobs.errors import OtherStorage, needing_extra
from speechfleet.worker.jobs.inputs import Input
from speechfleet.worker.jobs.messages import HasMore
from speechfleet.worker.jobs.open_job import OpenJob
from speechfleet.worker.jobs.part import Part
from speechfleet.worker.jobs.plan import Plan
from speechfleet.worker.jobs.postponed import Postponed
from speechfleet.worker.jobs.time_limits import load_limit, long_limit
from speechfleet.worker.jobs.voices import find_speaker
from speechfleet.worker.models.base import AnyProcessor
from speechfleet.worker.models.recognition.audio_part import AudioPart, AudioProcessor


class OpenRecording(OpenJob):
    def __init__(self, plan: Plan, settings: Settings, redis: Redis) -> None:
        super().__init__(plan, settings, redis)
        assert isinstance(plan.step, AudioRequest)
        self._step = plan.step
        self._input = Input(plan.step.audio, [*settings.input_roots, settings.storage])
        self._files, self._lock = ExitStack(), threading.Lock()
        # The first part to get the lock sets these.
        self._reader: PartReader | None = None
        self._warnings: list[JobWarning] = []
        self._speakers: FoundSpeakers | None = None
        self._cipher: Any = None

    @property
    def is_shareable(self) -> bool:
        return bool(self._reader and self._reader.seeks) and not is_http(self._step.audio)

    def open(self, part: Part) -> list[Speaker]:
        """Returns the enrolled voices that the job names."""
        request = self.plan.request
        names = request.voices if isinstance(request, DiarizeRequest) else ()
        voices = [find_speaker(self._redis, name, self.plan.spec) for name in names]
        if self._reader is None:
            self._input.check_server()
            limit = load_limit(self._settings.units[part.unit])
            part.slow_work(partial(self._open_once, part.claim), limit, self._input.waits_for)
        # Here, so that a recording which has changed fails before a model is loaded for it.
        self.decrypt(part.claim.values[:1])
        return voices

    def read(self, part: Part, opened: list[Speaker], processor: AnyProcessor) -> AudioPart:
        assert isinstance(processor, AudioProcessor)
        assert self._reader
        reader, number = self._reader, part.claim.lease.part
        if not number and self.expected_parts > 1 and self.is_shareable:
            part.tell(
                HasMore(part.token, self.expected_parts, True)
            )  # Others can begin while this part is read.
        limit = long_limit(self._settings.units[part.unit], number)
        excerpt = part.slow_work(partial(reader.read, number, processor.voice), limit, self._input.waits_for)
        if not number:
            excerpt = replace(excerpt, warnings=[*self._warnings, *excerpt.warnings])
        names = dict(enumerate(self._step.channel_names if isinstance(self._step, TranscribeRequest) else ()))
        names |= self._speakers.channels if self._speakers else {}
        job_key = f"{part.claim.record.fields['created']} {part.claim.lease.job_id}"
        return AudioPart(
            job_key, number, reader.source, excerpt, part.run_model, opened, self._speakers, names
        )

    def encrypt(self, values: list[Any]) -> list[Any]:
        return list(map(self._cipher.encrypt, values)) if self._cipher else values

    def decrypt(self, saved: Sequence[Any]) -> Sequence[Any]:
        return list(map(self._cipher.decrypt, saved)) if self._cipher else saved

    def finish(self, part: Part) -> None:
        assert self._reader
        self._reader.forget(part.claim.lease.part)

    def abandon(self) -> None:
        self._input.abandon()

    def close(self) -> None:
        self._files.close()

    def _open_once(self, claim: Claim) -> None:
        with self._lock, ExitStack() as files:
            if self._reader is None:
                reader = self._open_reader(claim, files)
                self._speakers = self._found_speakers(claim)
                if self.plan.is_encrypted:
                    with needing_extra():
                        from speechfleet.worker.jobs.encryption import RecordingCipher
                    self._cipher = RecordingCipher(reader.source, claim.lease.job_id)
                self._reader, self._files = reader, files.pop_all()

    def _open_reader(self, claim: Claim, files: ExitStack) -> PartReader:
        request, parts, known_seconds = self._step, Parts(self._redis), claim.record.seconds
        self._check_storage()
        source = replace(files.enter_context(self._input.open()), seconds=known_seconds or 0)
        source, self._warnings = with_track(source, request.track, getattr(request, "language", None))
        self.expected_parts = expected_parts(source.seconds)
        if not known_seconds and self.expected_parts > 1:
            parts.plan(claim.lease, source.seconds, self.expected_parts)
        channels = None
        if isinstance(request, TranscribeRequest) and request.split_channels:
            channels = count_channels(source)
            if 1 < channels < len(request.channel_names):
                message = (
                    f"The recording has {channels} channels, so the further channel_names had no effect."
                )
                self._warnings.append(JobWarning(code="option_ignored", message=message))
        reader = PartReader(source, partial(parts.agree_seam, claim.lease.job_id), channels)
        files.callback(reader.close)
        if self.expected_parts > 1:
            reader.open()
        return reader

    def _check_storage(self) -> None:
        if (upload := self.plan.spec.upload) and not is_within(upload, self._input.roots):
            theirs, own = map(without_secrets, (upload.rsplit("/", 3)[0], self._settings.storage))
            raise OtherStorage(
                "storage_failed", f"The audio is in {theirs}, and the worker's storage_url is {own}."
            )

    def _found_speakers(self, claim: Claim) -> FoundSpeakers | None:
        if not claim.record.has_advanced:
            return None
        if (found := Parts(self._redis).earlier(claim.lease.job_id)) is None:
            raise Postponed  # The job has ended since, or Redis has lost its last writes.
        return FoundSpeakers.model_validate_json(found)
