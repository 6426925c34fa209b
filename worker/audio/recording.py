"""Decoding a recording as a stream, with every sample at its true time."""

import math
from collections.abc import Generator, Iterator

import av
import numpy as np

from speechfleet.contract.limits import check_audio_seconds
from speechfleet.contract.results import JobWarning
from speechfleet.worker.audio.container import Media, bad_audio, next_recording, open_media
from speechfleet.worker.audio.mixdown import Mixdown
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.source import Source

_RUN_SECONDS = 8
#: Timestamps wander by less than this without anything being missing.
_JITTER_SECONDS = 0.05
#: In a broadcast stream, a longer jump is a new clock and not a pause.
_CLOCK_JUMP_SECONDS = 10
_BROADCAST = frozenset({"mpeg", "mpegts"})
_MISSING_END_SECONDS = 0.5
_AUDIBLE_SECONDS = 0.2
_MAX_READ_ERRORS = 100
_MAX_WARNINGS = 100
#: FFmpeg invents the timestamps of these formats, and gets them wrong when the sample rate changes.
_UNTIMED = frozenset({"aac", "ac3", "amr", "eac3", "loas", "mp3", "wav"})
#: Their frames are numbered without gaps, so a gap is lost sound and not a pause in recording.
_GAPLESS = frozenset({"flac", "ogg"})
_AMR_SILENCE_BYTES = 7
#: MP3s that were joined end to end have these between their frames.
_TAGS = (b"ID3", b"TAG", b"APETAGEX")


class Recording:
    """Iterate once for the samples. Sound that is missing becomes silence, so later times stay right."""

    def __init__(self, source: Source, rate: int = RATE, channels: int | None = None) -> None:
        """With a number of `channels`, the samples have a column for each, and are not mixed down."""
        self._source, self._rate, self._channels = source, rate, channels
        self._damage: list[list[float]] = []
        self._clock = 0.0
        self._emitted = 0
        self._next_byte = 0
        #: Sound before this time may be passed over. It is still decoded, which alone keeps the clock right.
        self.wanted_from = 0.0

    @property
    def position(self) -> int:
        """The number of the next sample."""
        return self._emitted

    @property
    def seconds(self) -> float:
        """How much has been read."""
        return self._emitted / self._rate

    def silence(self, count: int) -> Samples:
        return np.zeros((count, self._channels) if self._channels else count, np.float32)

    def warnings(self, since: float = 0, until: float = math.inf) -> list[JobWarning]:
        spans = [
            (max(start, since), min(end, until))
            for start, end in self._damage
            if end >= since and start < until
        ]
        return [
            JobWarning(
                code="damaged_audio",
                message=f"The sound from {start:.2f} s to {end:.2f} s is damaged or missing, and was skipped.",
                start=round(start, 3),
                end=round(end, 3),
            )
            for start, end in spans
        ]

    def __iter__(self) -> Generator[Samples, None, None]:
        start: int | None = 0
        while start is not None:
            self._next_byte = 0
            with open_media(self._source, start) as media:
                format = media.container.format.name
                for run in self._convert(self._decode(media)):
                    self._emitted += len(run)
                    check_audio_seconds(self.seconds, self._source.name)
                    yield run
            start = next_recording(self._source, format, start + self._next_byte) if self._next_byte else None

    def _decode(self, media: Media) -> Iterator[av.AudioFrame | float]:
        """Frames, and between them the seconds of silence that keep the next frame on time."""
        container = media.container
        name = container.format.name
        jumps = name in _BROADCAST
        # A video's clock starts with its first stream, which may be the picture.
        origin = (container.start_time or 0) / av.time_base if _has_picture(media) else None
        heard = False
        good_bytes, good_seconds = 0, 0.0
        began = self._clock
        for packet in self._packets(media):
            # Demuxers step over damage without a word. This is the sound that would fit in what they left out.
            unread = 0.0
            if packet.pos is not None:
                unread = (packet.pos - self._next_byte) * good_seconds / good_bytes if good_bytes else 0
                self._next_byte = packet.pos + (0 if name == "ogg" else packet.size)
            if name == "aac" and unread > _JITTER_SECONDS:
                yield self._skip(unread, damaged=True)
            try:
                frames = media.stream.decode(packet)
            except av.FFmpegError:
                lost = float((packet.duration or 0) * (packet.time_base or 0))
                harmless = _is_amr_silence(media, packet) or bytes(packet).startswith(_TAGS)
                if name in _UNTIMED and good_bytes and not harmless:
                    # The parser hands over a whole damaged stretch as one packet.
                    lost = packet.size * good_seconds / good_bytes
                yield self._skip(lost, damaged=not harmless)
                continue
            good_bytes += packet.size
            for frame in frames:
                if frame.pts is not None and frame.time is not None and name not in _UNTIMED:
                    origin = frame.time - self._clock if origin is None else origin
                    gap = frame.time - origin - self._clock
                    if gap < -1 or (jumps and heard and gap > _CLOCK_JUMP_SECONDS):
                        origin += gap
                    elif gap > _JITTER_SECONDS:
                        lost_bytes = gap > _AUDIBLE_SECONDS and (unread > gap / 4 or name == "asf")
                        yield self._skip(gap, damaged=heard and (name in _GAPLESS or lost_bytes))
                heard = True
                self._clock += frame.samples / frame.sample_rate
                good_seconds += frame.samples / frame.sample_rate
                yield frame
        if not heard and not began and (self._damage or not self._clock):
            raise bad_audio(self._source.name, "holds no sound that can be decoded.")
        if (end := began + (media.promised_seconds or 0)) > self._clock + _MISSING_END_SECONDS:
            self._note_damage(self._clock, end)

    def _packets(self, media: Media) -> Iterator["av.Packet[av.AudioStream]"]:
        for _ in range(_MAX_READ_ERRORS):
            try:
                yield from media.container.demux(media.stream)
            except av.FFmpegError as error:
                # Ogg's word for a next recording that has another rate or other channels.
                if media.container.format.name == "ogg" and isinstance(error, av.error.PatchWelcomeError):
                    return
                self._note_damage(self._clock, self._clock)
            except IndexError:
                continue  # PyAV trips over a stream that first appears in the middle of a broadcast.
            else:
                return
        self._note_damage(self._clock, max(self._clock, media.seconds or 0))

    def _skip(self, seconds: float, *, damaged: bool) -> float:
        check_audio_seconds(self._clock + seconds, self._source.name)
        if damaged:
            self._note_damage(self._clock, self._clock + seconds)
        self._clock += seconds
        return seconds

    def _note_damage(self, start: float, end: float) -> None:
        last = self._damage[-1] if self._damage else None
        if last and (start - last[1] < 1 or len(self._damage) >= _MAX_WARNINGS):
            last[:] = min(last[0], start), max(last[1], end)
        else:
            self._damage.append([start, end])

    def _convert(self, decoded: Iterator[av.AudioFrame | float]) -> Iterator[Samples]:
        converter: _Converter | None = None
        for item in decoded:
            if self._clock < self.wanted_from:
                converter, before, self._emitted = None, self._emitted, round(self._clock * self._rate)
                if before // (_RUN_SECONDS * self._rate) != self._emitted // (_RUN_SECONDS * self._rate):
                    yield self.silence(0)
                continue
            if converter and (isinstance(item, float) or not converter.takes(item)):
                yield from self._mix(converter, converter.finish())
                converter = None
            if isinstance(item, float):
                count = round(self._clock * self._rate) - self._emitted
                for start in range(0, count, _RUN_SECONDS * self._rate):
                    yield self.silence(min(_RUN_SECONDS * self._rate, count - start))
            else:
                converter = converter or _Converter(item, self._rate)
                yield from self._mix(converter, converter.add(item))
        if converter:
            yield from self._mix(converter, converter.finish())

    def _mix(self, converter: "_Converter", resampled: list[av.AudioFrame]) -> Iterator[Samples]:
        for frame in resampled:
            frames = frame.to_ndarray().astype(np.float32, copy=False).reshape(frame.samples, -1)
            sound = np.abs(frames) < 1e15  # False for NaN too.
            if not sound.all():
                rows = np.flatnonzero(~sound.all(axis=1)) / self._rate + self.seconds
                self._note_damage(float(rows[0]), float(rows[-1]))
                frames = np.where(sound, frames, np.float32(0))
            yield _columns(frames, self._channels) if self._channels else converter.mixdown(frames)


class _Converter:
    """Resamples frames of one shape. It gathers them first, since each call costs more than a frame's work."""

    def __init__(self, first: av.AudioFrame, rate: int) -> None:
        self._shape = _shape(first)
        self._gathered = av.AudioFifo()
        self._resampler = av.AudioResampler("flt", first.layout, rate)
        self.mixdown = Mixdown([channel.name for channel in first.layout.channels])

    def takes(self, frame: av.AudioFrame) -> bool:
        return _shape(frame) == self._shape

    def add(self, frame: av.AudioFrame) -> list[av.AudioFrame]:
        frame.pts = None
        self._gathered.write(frame)
        return self._drain() if self._gathered.samples >= _RUN_SECONDS * frame.sample_rate else []

    def finish(self) -> list[av.AudioFrame]:
        return self._drain() + self._resampler.resample(None)

    def _drain(self) -> list[av.AudioFrame]:
        frame = self._gathered.read()
        return self._resampler.resample(frame) if frame else []


def _columns(frames: Samples, count: int) -> Samples:
    """A recording may change its number of channels on the way. Any beyond the first `count` join the last."""
    if frames.shape[1] > count:
        return np.column_stack([frames[:, : count - 1], frames[:, count - 1 :].mean(axis=1)])
    return np.pad(frames, ((0, 0), (0, count - frames.shape[1])))


def _shape(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _has_picture(media: Media) -> bool:
    cover = av.stream.Disposition.attached_pic
    return any(not stream.disposition & cover for stream in media.container.streams.video)


def _is_amr_silence(media: Media, packet: "av.Packet[av.AudioStream]") -> bool:
    """Phones send these short frames in pauses, and FFmpeg refuses them."""
    return media.stream.codec_context.name.startswith("amr") and packet.size <= _AMR_SILENCE_BYTES
