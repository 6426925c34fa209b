"""An open job whose input is a recording: a transcription, a diarization or an alignment."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from speechfleet.contract.requests import DiarizeRequest, TranscribeRequest
from speechfleet.contract.results import JobWarning
from speechfleet.contract.settings import Settings
from speechfleet.store.files.transfer import is_http
from speechfleet.store.jobs.leases import Claim
from speechfleet.store.jobs.parts import Parts
from speechfleet.store.redis.client import Redis
from speechfleet.worker.audio.decoding.length import count_channels
from speechfleet.worker.audio.parts import PartReader, expected_parts
from speechfleet.worker.audio.speaker import FoundSpeakers, Speaker
from speechfleet.worker.jobs.messages import HasMoreParts
from speechfleet.worker.jobs.open_source import OpenSource
from speechfleet.worker.jobs.part import Part
from speechfleet.worker.jobs.plan import JobPlan
from speechfleet.worker.jobs.time_limits import long_limit
from speechfleet.worker.jobs.voices import find_speaker
from speechfleet.worker.models.base import AnyProcessor
from speechfleet.worker.models.recognition.audio_part import AudioPart, AudioProcessor


class OpenRecording(OpenSource):
    def __init__(self, plan: JobPlan, settings: Settings, redis: Redis) -> None:
        super().__init__(plan, settings, redis)
        self._lock = threading.Lock()
        # The first of the job's parts to open the recording sets the next two fields, in `_open_once`.
        self._reader: PartReader | None = None
        self._speakers: FoundSpeakers | None = None

    @property
    def is_shareable(self) -> bool:
        return bool(self._reader and self._reader.is_seekable) and not is_http(self._request.audio)

    def open(self, part: Part) -> Callable[[AnyProcessor], AudioPart]:
        request = self.plan.request
        names = request.voices if isinstance(request, DiarizeRequest) else ()
        voices = [find_speaker(self._redis, name, self.plan.spec) for name in names]
        if self._reader is None:
            self._run_opening(part, partial(self._open_once, part.claim))
        # Decrypting fails if the recording has changed since the last try. Find that out before a model is loaded.
        self.decrypt(part.claim.values[:1])
        return partial(self._read, part, voices)

    def release_input(self, part: Part) -> None:
        assert self._reader
        self._reader.forget(part.claim.lease.part)

    def _read(self, part: Part, voices: list[Speaker], processor: AnyProcessor) -> AudioPart:
        assert isinstance(processor, AudioProcessor)
        assert self._reader
        reader, number = self._reader, part.claim.lease.part
        if number == 0 and self.expected_parts > 1 and self.is_shareable:
            # Announce the later parts now, so that other runners can start them while this one is read.
            part.send_to_device(HasMoreParts(part.token, self.expected_parts, is_shareable=True))
        limit = long_limit(self._settings.units[part.unit], number)
        audio = part.run_slow(partial(reader.read, number, processor.vad), limit, self._input.waits_for)
        if number == 0:
            audio = replace(audio, warnings=[*self._warnings, *audio.warnings])
        channel_names: dict[int, str] = {}
        if isinstance(self._request, TranscribeRequest):
            channel_names.update(enumerate(self._request.channel_names))
        if self._speakers:
            channel_names.update(self._speakers.channels)
        job_key = f"{part.claim.record.fields['created']} {part.claim.lease.job_id}"
        return AudioPart(
            job_key, number, reader.source, audio, part.run_model, voices, self._speakers, channel_names
        )

    def _open_once(self, claim: Claim) -> None:
        with self._lock, ExitStack() as files:
            if self._reader is None:
                reader = self._open_reader(claim, files)
                if claim.record.has_advanced:
                    self._speakers = FoundSpeakers.model_validate_json(self._earlier_result(claim))
                self._files = files.pop_all()
                self._reader = reader

    def _open_reader(self, claim: Claim, files: ExitStack) -> PartReader:
        request, known_seconds = self._request, claim.record.seconds
        parts = Parts(self._redis)
        source = self._open_source(claim, files)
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
        agree_seam = partial(parts.agree_seam, claim.lease.job_id)
        separates = isinstance(self.plan.request, TranscribeRequest)
        reader = PartReader(source, agree_seam, channels, separates=separates)
        files.callback(reader.close)
        if self.expected_parts > 1:
            reader.open()
        return reader
