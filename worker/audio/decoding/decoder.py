"""Decoding the packets of FFmpeg's demuxers, with a clock that stays right across damage, pauses and seeks."""

import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeAlias

import av

from speechfleet.contract.limits import PART_SECONDS
from speechfleet.worker.audio.decoding.container import Media
from speechfleet.worker.audio.decoding.damage import Damage
from speechfleet.worker.audio.decoding.headers import TAGS

Packet: TypeAlias = "av.Packet[av.AudioStream]"
#: Frames that follow each other, after the time at which the first begins.
Decoded = tuple[float, list[av.AudioFrame]]

#: Timestamps wander by less than this without anything being missing.
_JITTER_SECONDS = 0.05
#: In a broadcast stream, a longer jump is a new clock and not a pause.
_CLOCK_JUMP_SECONDS = 10
_BROADCAST = frozenset({"mpeg", "mpegts"})
_AUDIBLE_SECONDS = 0.2
_MAX_READ_ERRORS = 100
#: FFmpeg invents the timestamps of these formats, and gets them wrong when the sample rate changes.
_UNTIMED = frozenset({"aac", "ac3", "amr", "eac3", "loas", "mp3", "wav"})
#: Their frames are numbered without gaps, so a gap is lost sound and not a pause in recording.
_GAPLESS = frozenset({"flac", "ogg"})
_AMR_SILENCE_BYTES = 7
#: By format, the codecs whose frames have an exact time after a seek. Matroska's milliseconds are too coarse for PCM.
_SEEKING_CODECS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("aiff", "alaw", "au", "mulaw", "w64", "wav"), ("pcm_",)),
    **dict.fromkeys(("flac", "matroska", "ogg"), ("aac", "alac", "flac", "opus")),
    "mov": ("aac", "alac", "flac", "opus", "pcm_"),
}
#: So many frames after a seek must have the times that a count from the start would give them.
_CHECKED_FRAMES = 4


class Decoder:
    """Decodes one recording, which begins at `clock` if it was joined on to another."""

    def __init__(self, media: Media, damage: Damage, clock: float = 0) -> None:
        self.media, self._damage = media, damage
        #: The time of the next frame.
        self.clock = clock
        self.has_sound = False
        #: The timestamp of time zero. A video's clock starts with its first stream, which may be the picture.
        self._origin = (media.container.start_time or 0) / av.time_base if media.has_picture else None
        self._tick = float(media.stream.time_base or 0)
        self._next_byte = self._unread_bytes = 0
        self._good_bytes, self._good_seconds = 0, 0.0
        self._frame_seconds = 0.0
        #: The origin, and the time and length of an early frame, from which all others lie whole frames away.
        self._grid: tuple[float, float, float] | None = None
        self._frame_count = 0

    def decode(self) -> Iterator[Decoded]:
        for packet in self._packets():
            if (
                self.media.format == "aac"
                and (unread := self._seconds_in(self._unread_bytes)) > _JITTER_SECONDS
            ):
                self._skip(unread, is_damage=True)
            try:
                frames = self.media.stream.decode(packet)
            except av.FFmpegError:
                self._skip_packet(packet)
                continue
            for frame in frames:
                if self.media.format not in _UNTIMED and (time := frame.time) is not None:
                    self._follow_timestamp(time)
                start, self._frame_seconds = self.clock, frame.samples / frame.sample_rate
                self.clock += self._frame_seconds
                self._good_seconds += self._frame_seconds
                self._frame_count += 1
                self.has_sound = True
                if self._frame_count == _CHECKED_FRAMES:
                    self._grid = (self._origin or 0, start, self._frame_seconds)
                yield start, [frame]
            self._good_bytes += packet.size

    def can_seek(self, seconds: float) -> bool:
        """`seconds` is the measured length. It differs from the header's if recordings were joined."""
        media = self.media
        if media.format == "flac" and seconds <= PART_SECONDS:
            return False  # A clip is measured by its header alone.
        is_exact = media.codec.startswith(_SEEKING_CODECS.get(media.format, ()))
        return is_exact and seconds > 0 and abs(seconds - (media.seconds or 0)) < _JITTER_SECONDS

    def seek(self, seconds: float) -> bool:
        """Go to a frame at or before this time. After False, the decoder is of no more use."""
        if self._grid is None:
            deque(itertools.islice(self.decode(), _CHECKED_FRAMES), maxlen=0)
        if self._grid is None:
            return False
        self._origin, anchor, step = self._grid
        # Past the header's length, timestamps may start again.
        seconds = min(seconds, self.media.seconds or 0)
        early = (_CHECKED_FRAMES + 1) * step
        while not (times := self._times_from(max(0, seconds - early))) or times[-1] > seconds:
            if early > seconds:
                return False
            early *= 2  # Damage, or a file that was cut short, has no frames near the time.
        if self.media.codec.startswith("pcm_"):
            step = 1 / self.media.stream.sample_rate
        counted = [anchor + round((time - anchor) / step) * step for time in times]
        self.clock = counted[-1]
        return all(abs(one - other) < 1.01 * self._tick for one, other in zip(times, counted, strict=True))

    def next_recording(self) -> int | None:
        """At the end of this one, the first byte of a recording that was joined on to it."""
        return self.media.next_recording(self._next_byte) if self._next_byte else None

    def _times_from(self, seconds: float) -> list[float]:
        """Seek, decode a few frames, and return the times at which they end, or none if that fails."""
        media, origin = self.media, self._origin or 0
        with suppress(av.FFmpegError):
            if media.has_picture:  # Matroska indexes only the picture.
                media.container.seek(int((origin + seconds) * av.time_base))
            else:
                media.container.seek(int((origin + seconds) / self._tick), stream=media.stream)
            decoded = (frame for packet in self._packets() for frame in media.stream.decode(packet))
            frames = list(itertools.islice(decoded, _CHECKED_FRAMES))
            ends = [each.time + each.samples / each.sample_rate for each in frames if each.time is not None]
            # A recording's last frame is shorter than the others, and so would seem out of step.
            if len(ends) == _CHECKED_FRAMES and frames[-1].samples >= frames[0].samples:
                return [end - origin for end in ends]
        return []

    def _packets(self) -> Iterator[Packet]:
        media = self.media
        for _ in range(_MAX_READ_ERRORS):
            try:
                for packet in media.container.demux(media.stream):
                    # Demuxers skip damage silently, and only the packets' places show it.
                    self._unread_bytes = 0
                    if (position := packet.pos) is not None:
                        self._unread_bytes = position - self._next_byte
                        self._next_byte = position + (0 if media.format == "ogg" else packet.size)
                    yield packet
            except av.FFmpegError as error:
                # This is how the Ogg demuxer reports a chained recording with another rate or other channels.
                if media.format == "ogg" and isinstance(error, av.error.PatchWelcomeError):
                    return
                self._damage.note(self.clock, self.clock)
            except IndexError:
                continue  # PyAV trips over a stream that first appears in the middle of a broadcast.
            else:
                return
        self._damage.note(self.clock, max(self.clock, media.seconds or 0))

    def _follow_timestamp(self, time: float) -> None:
        format = self.media.format
        if self._origin is None:
            self._origin = time - self.clock
        gap = time - self._origin - self.clock
        if gap < -1 or (format in _BROADCAST and self.has_sound and gap > _CLOCK_JUMP_SECONDS):
            self._origin += gap
        elif gap > (self._tick / 2 if format == "flac" else _JITTER_SECONDS):  # FLAC numbers its samples.
            lost_bytes = format == "asf" or self._seconds_in(self._unread_bytes) > gap / 4
            is_lost = format in _GAPLESS or (gap > _AUDIBLE_SECONDS and lost_bytes)
            self._skip(gap, is_damage=self.has_sound and is_lost)

    def _skip_packet(self, packet: Packet) -> None:
        """Keep the time of a packet that can't be decoded."""
        # Phones send short AMR frames in pauses, and FFmpeg refuses them.
        is_pause = self.media.codec.startswith("amr") and packet.size <= _AMR_SILENCE_BYTES
        is_damage = not (is_pause or bytes(packet).startswith(TAGS))
        seconds = (packet.duration or 0) * self._tick
        if self.media.format in _UNTIMED and self._good_bytes and is_damage:
            seconds = self._seconds_in(
                packet.size
            )  # The parser hands over a whole damaged stretch as one packet.
        self._skip(seconds, is_damage=is_damage)

    def _seconds_in(self, size: int) -> float:
        """How much sound fits in so many bytes, at the bit rate so far."""
        return size * self._good_seconds / self._good_bytes if self._good_bytes else 0

    def _skip(self, seconds: float, *, is_damage: bool) -> None:
        whole_frames = round(seconds / self._frame_seconds) * self._frame_seconds if self.has_sound else 0
        if abs(seconds - whole_frames) <= self._tick:
            seconds = whole_frames  # Matroska rounds its times to milliseconds.
        if is_damage:
            self._damage.note(self.clock, self.clock + seconds)
        self.clock += seconds
