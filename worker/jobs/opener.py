"""From a claim to work for the runner. A bad request or bad audio is refused here, before a model is loaded for it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import describe_units
from speechfleet.contract.names import find_unit, suggest
from speechfleet.contract.requests import (
    AudioRequest,
    DiarizeRequest,
    Request,
    SpeakRequest,
    TranscribeRequest,
)
from speechfleet.contract.results import JobWarning
from speechfleet.contract.settings import Settings
from speechfleet.contract.voices import choose_built_in
from speechfleet.store.files.input_roots import is_within
from speechfleet.store.files.outputs import Outputs
from speechfleet.store.jobs.leases import Claim
from speechfleet.store.jobs.parts import Parts
from speechfleet.store.redis.client import Redis, without_secrets
from speechfleet.worker.audio.speaker import Arrays, Extract, FoundSpeakers, Speaker
from speechfleet.worker.jobs.errors import needing_extra
from speechfleet.worker.jobs.inputs import open_input
from speechfleet.worker.jobs.retry_policy import OtherStorage, error_for
from speechfleet.worker.jobs.stages import current_stage
from speechfleet.worker.runner.work import Postponed, Seal, Work
from speechfleet.worker.speakers.sharing import Speakers
from speechfleet.worker.text.parts import TextPart, Voice, script_of
from speechfleet.worker.text.sentences import count_parts

if TYPE_CHECKING:
    from speechfleet.worker.audio.decoders import Decoders
    from speechfleet.worker.audio.parts import AudioPart, PartReader

#: A long recording stays open between its parts, since to open it again is to read it again from the start.
_MOST_IDLE = 3
_IDLE_SECONDS = 300


@dataclass
class _Open:
    files: ExitStack = field(default_factory=ExitStack)
    #: The first of the job's parts to get the lock opens it.
    reader: "PartReader | None" = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    users: int = 0
    idle_since: float = 0
    #: Its job may have more parts for this worker.
    wanted: bool = True


class Opener:
    def __init__(self, settings: Settings, redis: Redis, speakers: Speakers, threads: int) -> None:
        self._settings, self._units = settings, describe_units(settings.units)
        self._redis, self._parts, self._speakers = redis, Parts(redis), speakers
        self._open: dict[tuple[str, str, int], _Open] = {}
        self._lock = threading.RLock()
        self._threads = threads
        self._decoders: Decoders | None = None

    def open(self, claim: Claim, unit: str, files: ExitStack, meanwhile: Callable[[], None]) -> Work:
        """`unit` is the one that would run it. Its input stays open until `files` is closed.

        `meanwhile` is called now and then while the sound before a part is passed over.
        """
        stage = current_stage(self._redis, self._settings, claim.record)
        if not find_unit(named := claim.record.unit, [unit]):
            raise FleetError(
                "unknown_unit", f"There is no unit {named!r}{suggest(named, self._settings.units)}"
            )
        work, request = stage.work, stage.work.request
        self._units[unit].check(unit, request, self._units)
        if isinstance(request, SpeakRequest):
            work.part = self._text_part(claim, request, unit, files)
        elif isinstance(stage.request, AudioRequest):
            work.part = part = self._audio_part(claim, stage.request, request, files, meanwhile)
            if stage.is_private and work.ends_step:
                work.seal, work.is_streamed = self._seal(claim, part.reader), False
                # Only now, so that a recording which has changed fails its own job.
                for value in claim.values[:1]:
                    work.seal.open(value)
        return work

    def close_input(self, claim: Claim) -> None:
        """Let the job's recording close, since the job has ended or has no part left to take."""
        self._want(claim, is_wanted=False)

    def keep_input(self, claim: Claim) -> None:
        """Keep the job's recording open, since its part is put back and may return here."""
        self._want(claim, is_wanted=True)

    def drop_stale(self) -> None:
        with self._lock:
            idle = sorted((key for key, each in self._open.items() if not each.users), key=self._age)
            for key in idle:
                if not self._open[key].wanted or self._age(key) > _IDLE_SECONDS or key in idle[_MOST_IDLE:]:
                    self._open.pop(key).files.close()

    def _want(self, claim: Claim, *, is_wanted: bool) -> None:
        with self._lock:
            if found := self._open.get(_key(claim)):
                found.wanted = is_wanted

    def _seal(self, claim: Claim, reader: "PartReader") -> Seal:
        with needing_extra():
            from speechfleet.worker.jobs.sealing import RecordingSeal
        if "seal" not in reader.notes:
            reader.notes["seal"] = RecordingSeal(reader.source, claim.lease.job_id)
        seal: Seal = reader.notes["seal"]
        return seal

    def _audio_part(
        self,
        claim: Claim,
        step: AudioRequest,
        request: Request,
        files: ExitStack,
        meanwhile: Callable[[], None],
    ) -> "AudioPart":
        """`request` is what this unit is asked, which may be the diarization for `step`."""
        with needing_extra():
            from speechfleet.worker.audio.parts import AudioPart

        voices = [
            self._speaker(claim, name)
            for name in (request.voices if isinstance(request, DiarizeRequest) else ())
        ]
        reader = files.enter_context(self._reader(claim, step))
        files.callback(reader.leave, claim.lease.part)
        if claim.record.has_advanced and "speakers" not in reader.notes:
            if (found := self._parts.earlier(claim.lease.job_id)) is None:
                raise Postponed  # The job has ended since, or Redis has lost its last writes.
            reader.notes["speakers"] = FoundSpeakers.model_validate_json(found)
        speakers = reader.notes.get("speakers")
        names = dict(enumerate(step.channel_names if isinstance(step, TranscribeRequest) else ()))
        names |= speakers.channels if speakers else {}
        return AudioPart(
            reader, claim.lease.part, meanwhile, voices=voices, speakers=speakers, channel_names=names
        )

    def _speaker(self, claim: Claim, name: str | None) -> Speaker:
        spec = claim.record.spec
        if not (name and (url := (spec.references or {}).get(name))):
            return self._speakers.find(name, spec.owner)

        def derive(_: str, extract: Extract) -> Arrays:
            """The job's own reference is used once, so it skips the speaker cache."""
            with open_input(url, [self._settings.storage]) as source:
                return extract(replace(source, name=f"The reference of {name}"))

        return Speaker(name, 0, derive)

    def _text_part(self, claim: Claim, request: SpeakRequest, unit: str, files: ExitStack) -> TextPart:
        with needing_extra():
            script = script_of(request)
        built_in, blends = self._settings.units[unit].built_in_voices, self._units[unit].blends

        def find(name: str | None) -> Voice:
            return (
                choose_built_in(name, unit, built_in, blends=blends)
                if built_in
                else self._speaker(claim, name)
            )

        voices = {name: find(name) for name in request.named_voices}
        own, others = voices[request.named_voices[0]], {name: voices[name] for name in script.voices if name}
        if (outputs := Outputs.of(self._redis, claim, self._settings.storage)) is None:
            raise error_for("lost")
        files.callback(outputs.leave)
        part = TextPart(
            script,
            claim.lease.part,
            outputs,
            own,
            others,
            partial(self._voice_for, unit),
            self._speakers.cached,
        )
        if not claim.record.seconds and (expected := count_parts(script.text)) > 1:
            self._parts.plan(claim.lease, part.seconds, expected)
        return part

    def _voice_for(self, unit: str, language: str) -> str | None:
        """A built-in voice that speaks it, of this unit if it has one."""
        for each in (self._settings.units[unit], *self._settings.units.values()):
            for voice in each.built_in_voices:
                if each.locale_of(voice).partition("-")[0] == language:
                    return voice
        return None

    def _age(self, key: tuple[str, str, int]) -> float:
        return time.monotonic() - self._open[key].idle_since

    @contextmanager
    def _reader(self, claim: Claim, request: AudioRequest) -> Iterator["PartReader"]:
        with self._lock:
            found = self._open.setdefault(_key(claim), _Open())
            found.users += 1
        try:
            with found.lock:
                found.reader = found.reader or self._open_anew(claim, request, found.files)
            yield found.reader
        finally:
            with self._lock:
                found.users, found.idle_since = found.users - 1, time.monotonic()
                found.wanted &= found.reader is not None
                self.drop_stale()

    def _open_anew(self, claim: Claim, request: AudioRequest, kept: ExitStack) -> "PartReader":
        from speechfleet.worker.audio.decoders import Decoders
        from speechfleet.worker.audio.length import count_channels
        from speechfleet.worker.audio.parts import PartReader, expected_parts
        from speechfleet.worker.audio.tracks import with_track

        with self._lock:
            self._decoders = self._decoders or Decoders(self._threads)
        roots = [*self._settings.input_roots, self._settings.storage]
        if (upload := claim.record.spec.upload) and not is_within(upload, roots):
            theirs, own = map(without_secrets, (upload.rsplit("/", 3)[0], self._settings.storage))
            raise OtherStorage(
                "storage_failed", f"The audio is in {theirs}, and the worker's storage_url is {own}."
            )
        with ExitStack() as files:
            source = replace(
                files.enter_context(open_input(request.audio, roots)), seconds=claim.record.seconds or 0
            )
            source, warnings = with_track(source, request.track, getattr(request, "language", None))
            if not claim.record.seconds and (expected := expected_parts(source.seconds)) > 1:
                self._parts.plan(claim.lease, source.seconds, expected)
            is_split = isinstance(request, TranscribeRequest) and request.split_channels
            channels = count_channels(source) if is_split else None
            if isinstance(request, TranscribeRequest) and 1 < (channels or 0) < len(request.channel_names):
                message = (
                    f"The recording has {channels} channels, so the further channel_names had no effect."
                )
                warnings.append(JobWarning(code="option_ignored", message=message))
            reader = PartReader(
                source, partial(self._parts.agree_seam, claim.lease.job_id), channels, self._decoders
            )
            reader.warnings = warnings
            files.callback(reader.close)
            kept.push(files.pop_all())
            return reader


def _key(claim: Claim) -> tuple[str, str, int]:
    """Identifies one run of a step. An idempotency key may reuse an id, and a retry may follow a repair of the file."""
    fields = claim.record.fields
    return claim.lease.job_id, fields.get("retried") or fields["created"], claim.record.step
