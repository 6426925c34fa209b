"""Decoding a recording as a stream, with every sample at its true time."""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import TypeAlias

import av
import numpy as np

from speechfleet.contract.limits import check_audio_seconds
from speechfleet.worker.audio.container import Media, bad_audio, next_recording, open_media
from speechfleet.worker.audio.converter import RUN_SECONDS, Converter
from speechfleet.worker.audio.mp3 import count_frames
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.audio.source import Source

Packet: TypeAlias = "av.Packet[av.AudioStream]"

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
#: A packet of these has a fixed length that its decoder's state can't change.
_STEADY_CODECS = ("aac", "alac", "flac", "mp3", "opus", "pcm_")
#: Enough for a decoder to gather what a frame needs of those before it.
_LEAD_IN_SECONDS = 1
_SKIP_BYTES = 2**18
_PADDING_SECONDS = 0.2
_AMR_SILENCE_BYTES = 7
#: MP3s that were joined end to end have these between their frames.
_TAGS = (b"ID3", b"TAG", b"APETAGEX")


def clip_spans(spans: Iterable[Sequence[float]], since: float, until: float) -> list[tuple[float, float]]:
    return [(max(start, since), min(end, until)) for start, end in spans if end >= since and start < until]


class Recording:
    """Iterate once for the samples. Sound that is missing becomes silence, so later times stay right."""

    def __init__(self, source: Source, rate: int = RATE, channels: int | None = None) -> None:
        """With a number of `channels`, the samples have a column for each, and are not mixed down."""
        self._source, self._rate, self._channels = source, rate, channels
        self._damage: list[list[float]] = []
        self._clock = 0.0
        self._emitted = 0
        self._next_byte = 0
        self._end: int | None = None
        #: Sound before this time may be passed over. It is still read, which alone keeps the clock right.
        self.wanted_from = 0.0
        #: Whether most of such sound needs no decoding. Known once the file is open.
        self.passes_quickly = False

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

    def damage(self, since: float = 0, until: float = math.inf) -> list[tuple[float, float]]:
        """The start and end of each stretch that is damaged or missing."""
        return clip_spans(self._damage, since, until)

    def __iter__(self) -> Generator[Samples, None, None]:
        start: int | None = 0
        while start is not None:
            self._next_byte = 0
            with open_media(self._source, start) as media:
                format = media.container.format.name
                for run in self._convert(self._decode(media)):
                    run = run if self._end is None else run[: max(0, self._end - self._emitted)]
                    self._emitted += len(run)
                    check_audio_seconds(self.seconds, self._source.name)
                    yield run
            start = next_recording(self._source, format, start + self._next_byte) if self._next_byte else None

    def _decode(self, media: Media) -> Iterator[av.AudioFrame | float]:
        """Frames, and between them the seconds of silence that keep the next frame on time, or that are passed over."""
        container = media.container
        name = container.format.name
        jumps = name in _BROADCAST
        # A video's clock starts with its first stream, which may be the picture.
        origin = (container.start_time or 0) / av.time_base if _has_picture(media) else None
        heard = False
        good_bytes, good_seconds = 0, 0.0
        began = self._clock
        lengths = _Lengths(media)
        self.passes_quickly = lengths.are_known
        for packet in self._packets(media):
            # Demuxers skip damage silently. This is the duration that would fit in the bytes that they skipped.
            unread = 0.0
            if (position := packet.pos) is not None:
                unread = (position - self._next_byte) * good_seconds / good_bytes if good_bytes else 0
                self._next_byte = position + (0 if name == "ogg" else packet.size)
            if name == "aac" and unread > _JITTER_SECONDS:
                yield self._skip(unread, damaged=True)
            spare = self.wanted_from - _LEAD_IN_SECONDS - self._clock
            if (
                spare > 0
                and 0 < (usual := lengths.usual(packet)) <= spare
                and self._is_on_time(packet, origin, name)
            ):
                count, size = (
                    _skip_frames(media, packet, spare / usual) if name == "mp3" else (1, packet.size)
                )
                good_bytes, good_seconds = good_bytes + size, good_seconds + count * usual
                self._clock += count * usual
                yield count * usual
                continue
            try:
                frames = media.stream.decode(packet)
            except av.FFmpegError:
                if usual := lengths.usual(packet):
                    # Counted in the same way as by a reader that skips this packet.
                    good_bytes, good_seconds = good_bytes + packet.size, good_seconds + usual
                    yield self._skip(usual, damaged=True)
                    continue
                lost = float((packet.duration or 0) * (packet.time_base or 0))
                harmless = _is_amr_silence(media, packet) or bytes(packet).startswith(_TAGS)
                if name in _UNTIMED and good_bytes and not harmless:
                    # The parser hands over a whole damaged stretch as one packet.
                    lost = packet.size * good_seconds / good_bytes
                yield self._skip(lost, damaged=not harmless)
                continue
            good_bytes += packet.size
            lengths.decoded.append((packet, frames))
            for frame in frames:
                if name not in _UNTIMED and frame.pts is not None and frame.time is not None:
                    origin = frame.time - self._clock if origin is None else origin
                    gap = frame.time - origin - self._clock
                    if gap < -1 or (jumps and heard and gap > _CLOCK_JUMP_SECONDS):
                        origin += gap
                    elif gap > _JITTER_SECONDS:
                        lost_bytes = gap > _AUDIBLE_SECONDS and (unread > gap / 4 or name == "asf")
                        yield self._skip(gap, damaged=heard and (name in _GAPLESS or lost_bytes))
                heard = True
                self._clock += (seconds := frame.samples / frame.sample_rate)
                good_seconds += seconds
                yield frame
        if not heard and not began and (self._damage or not self._clock):
            raise bad_audio(self._source.name, "holds no sound that can be decoded.")
        if (end := began + (media.promised_seconds or 0)) > self._clock + _MISSING_END_SECONDS:
            self._note_damage(self._clock, end)
        elif name == "mp3" and 0 < self._clock - end < _PADDING_SECONDS:
            # After a seek, FFmpeg no longer knows where the encoder's padding begins.
            self._end = round(end * self._rate)

    def _is_on_time(self, packet: Packet, origin: float | None, format: str) -> bool:
        if format in _UNTIMED:
            return True
        if packet.pts is None or packet.time_base is None or origin is None:
            return False
        return abs(packet.pts * float(packet.time_base) - origin - self._clock) < _JITTER_SECONDS / 2

    def _packets(self, media: Media) -> Iterator[Packet]:
        for _ in range(_MAX_READ_ERRORS):
            try:
                yield from media.container.demux(media.stream)
            except av.FFmpegError as error:
                # This is how the Ogg demuxer reports a chained recording with another rate or other channels.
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
        converter: Converter | None = None
        is_resuming = False
        for item in decoded:
            if self._clock < self.wanted_from:
                converter, before, self._emitted = None, self._emitted, round(self._clock * self._rate)
                if before // (RUN_SECONDS * self._rate) != self._emitted // (RUN_SECONDS * self._rate):
                    yield self.silence(0)
                is_resuming = True
                continue
            if converter and (isinstance(item, float) or not converter.add(item)):
                yield from converter.finish()
                converter = None
            if isinstance(item, float):
                count = round(self._clock * self._rate) - self._emitted
                for start in range(0, count, RUN_SECONDS * self._rate):
                    yield self.silence(min(RUN_SECONDS * self._rate, count - start))
            elif converter is None:
                start_seconds = self._clock - item.samples / item.sample_rate
                converter = Converter(item, start_seconds, self._rate, self._channels, self._note_damage)
                self._emitted = converter.align() if is_resuming else self._emitted
            elif converter.has_run:
                yield from converter.drain()
            is_resuming = False
        if converter:
            yield from converter.finish()


class _Lengths:
    """Learns packets' durations, so that a packet like the last few can be skipped without decoding."""

    def __init__(self, media: Media) -> None:
        format, codec = media.container.format.name, media.stream.codec_context.codec.canonical_name
        self.are_known = codec.startswith(_STEADY_CODECS) and format not in _UNTIMED - {"mp3", "wav"}
        self._is_mp3 = codec == "mp3"
        #: The packets that were decoded since the last question, with their frames.
        self.decoded: deque[tuple[Packet, list[av.AudioFrame]]] = deque(maxlen=3)
        self._sort: tuple[int | None, int] | None = None
        self._seconds = 0.0

    def usual(self, packet: Packet) -> float:
        """The duration of recent packets like this one, or zero if it differs from them."""
        if not self.are_known:
            return 0
        if len(self.decoded) == self.decoded.maxlen:
            seen = {
                (self._sort_of(each), sum(frame.samples / frame.sample_rate for frame in frames))
                for each, frames in self.decoded
            }
            self._sort, self._seconds = seen.pop() if len(seen) == 1 else (None, 0)
            self.decoded.clear()
        return self._seconds if packet.duration and self._sort_of(packet) == self._sort else 0

    def _sort_of(self, packet: Packet) -> tuple[int | None, int]:
        # An MP3 frame's header has its sample rate, and damage or a tag has no header.
        return packet.duration, int.from_bytes(bytes(packet)[:3]) & 0xFFFF0C if self._is_mp3 else 0


def _skip_frames(media: Media, packet: Packet, most: float) -> tuple[int, int]:
    """Pass over this packet of an MP3, and more like it up to `most` in all. Returns their count and their bytes."""
    if packet.pos is not None and packet.pos >= 0:
        # FFmpeg cuts the encoder's delay off the packet that follows a seek, so that one must be passed over too.
        count, size = count_frames(media.peek(_SKIP_BYTES, packet.pos), int(min(most, _SKIP_BYTES)) - 2)
        if count > 1:
            media.container.seek(packet.pos + size, unsupported_byte_offset=True)
            return count, size
    return 1, packet.size


def _has_picture(media: Media) -> bool:
    cover = av.stream.Disposition.attached_pic
    return any(not stream.disposition & cover for stream in media.container.streams.video)


def _is_amr_silence(media: Media, packet: Packet) -> bool:
    """Phones send these short frames in pauses, and FFmpeg refuses them."""
    return media.stream.codec_context.name.startswith("amr") and packet.size <= _AMR_SILENCE_BYTES
