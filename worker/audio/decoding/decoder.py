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
#: A start time in seconds, and the consecutive frames that begin at it.
TimedFrames = tuple[float, list[av.AudioFrame]]

#: A jump in timestamps that is smaller than this is jitter, and not missing audio.
_JITTER_SECONDS = 0.05
#: In a broadcast stream, a longer jump in timestamps means that the clock was reset, not that recording paused.
_CLOCK_JUMP_SECONDS = 10
_BROADCAST_FORMATS = frozenset({"mpeg", "mpegts"})
_AUDIBLE_SECONDS = 0.2
_MAX_READ_ERRORS = 100
#: Formats whose timestamps FFmpeg invents, and gets wrong when the sample rate changes.
_UNTIMED_FORMATS = frozenset({"aac", "ac3", "amr", "eac3", "loas", "mp3", "wav"})
#: Formats that number their frames consecutively, so that a gap is lost audio and not a pause in recording.
_GAPLESS_FORMATS = frozenset({"flac", "ogg"})
_AMR_SILENCE_BYTES = 7
#: For each format, the codecs (by name prefix) in which a seek lands at an exactly known time. PCM in Matroska is left
#: out, since Matroska's timestamps are only whole milliseconds.
_SEEKING_CODECS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("aiff", "alaw", "au", "mulaw", "w64", "wav"), ("pcm_",)),
    **dict.fromkeys(("flac", "matroska", "ogg"), ("aac", "alac", "flac", "opus")),
    "mov": ("aac", "alac", "flac", "opus", "pcm_"),
}
#: A seek is trusted only if this many frames after it have the times that counting from the start would give.
_CHECKED_FRAMES = 4


class PacketDecoder:
    """Decodes one recording. `clock` is its start time, which is above zero for a later one in a concatenated file."""

    def __init__(self, media: Media, damage: Damage, clock: float = 0) -> None:
        self.media = media
        self._damage = damage
        #: The time of the next frame.
        self.clock = clock
        self.has_audio = False
        #: The timestamp that counts as time zero. In a video, that is the start of the earliest stream.
        self._origin = (media.container.start_time or 0) / av.time_base if media.has_video else None
        #: The seconds in one unit of the stream's timestamps.
        self._tick = float(media.stream.time_base or 0)
        self._next_byte = self._skipped_bytes = 0
        #: The total bytes and seconds of the packets that decoded without error, which give the mean bit rate.
        self._good_bytes, self._good_seconds = 0, 0.0
        self._frame_seconds = 0.0
        #: `_origin`, and the start time and duration of one early frame. All frames start a whole number of durations
        #: after that frame, so `seek` can check the timestamps where it lands.
        self._grid: tuple[float, float, float] | None = None
        self._frame_count = 0

    def decode(self) -> Iterator[TimedFrames]:
        for packet in self._packets():
            if self.media.format == "aac":
                skipped_seconds = self._seconds_in(self._skipped_bytes)
                if skipped_seconds > _JITTER_SECONDS:
                    self._skip(skipped_seconds, is_damage=True)
            try:
                frames = self.media.stream.decode(packet)
            except av.FFmpegError:
                self._skip_packet(packet)
                continue
            for frame in frames:
                if self.media.format not in _UNTIMED_FORMATS and frame.time is not None:
                    self._follow_timestamp(frame.time)
                start = self.clock
                self._frame_seconds = frame.samples / frame.sample_rate
                self.clock += self._frame_seconds
                self._good_seconds += self._frame_seconds
                self._frame_count += 1
                self.has_audio = True
                if self._frame_count == _CHECKED_FRAMES:
                    self._grid = (self._origin or 0, start, self._frame_seconds)
                yield start, [frame]
            self._good_bytes += packet.size

    def can_seek(self, seconds: float) -> bool:
        """Whether a seek in this file would land on an exactly known sample.

        `seconds` is the measured duration. If the header's differs, the file may be concatenated, so seeking is unsafe.
        """
        media = self.media
        if media.format == "flac" and seconds <= PART_SECONDS:
            return False  # A short FLAC is not checked for concatenation, so its header may be wrong.
        is_exact = media.codec.startswith(_SEEKING_CODECS.get(media.format, ()))
        return is_exact and seconds > 0 and abs(seconds - (media.seconds or 0)) < _JITTER_SECONDS

    def seek(self, seconds: float) -> bool:
        """Seek to a frame at or before `seconds`. Returns False on failure, after which the decoder can't be used."""
        if self._grid is None:
            deque(itertools.islice(self.decode(), _CHECKED_FRAMES), maxlen=0)
        if self._grid is None:
            return False
        self._origin, anchor, spacing = self._grid
        # Never seek past the header's duration, since beyond it a concatenated file's timestamps may restart.
        seconds = min(seconds, self.media.seconds or 0)
        lead_seconds = (_CHECKED_FRAMES + 1) * spacing
        while True:
            times = self._times_from(max(0, seconds - lead_seconds))
            if times and times[-1] <= seconds:
                break
            if lead_seconds > seconds:
                return False
            lead_seconds *= 2  # Retry from further back, as damage may leave no frames near the target.
        if self.media.codec.startswith("pcm_"):
            spacing = 1 / self.media.stream.sample_rate
        counted = [anchor + round((time - anchor) / spacing) * spacing for time in times]
        self.clock = counted[-1]
        return all(abs(one - other) < 1.01 * self._tick for one, other in zip(times, counted, strict=True))

    def next_recording(self) -> int | None:
        """After decoding ends, the byte offset of the next recording in a concatenated file, if there is one."""
        return self.media.next_recording(self._next_byte) if self._next_byte else None

    def _times_from(self, seconds: float) -> list[float]:
        """Seek, decode a few frames, and return the times at which they end, or an empty list on failure."""
        media = self.media
        origin = self._origin or 0
        with suppress(av.FFmpegError):
            if media.has_video:  # Seek by the video stream, since Matroska indexes no other.
                media.container.seek(int((origin + seconds) * av.time_base))
            else:
                media.container.seek(int((origin + seconds) / self._tick), stream=media.stream)
            decoded = (frame for packet in self._packets() for frame in media.stream.decode(packet))
            frames = list(itertools.islice(decoded, _CHECKED_FRAMES))
            ends = [each.time + each.samples / each.sample_rate for each in frames if each.time is not None]
            # Reject frames that include the recording's last one, which is shorter and so would fail `seek`'s check
            # that frames are evenly spaced.
            if len(ends) == _CHECKED_FRAMES and frames[-1].samples >= frames[0].samples:
                return [end - origin for end in ends]
        return []

    def _packets(self) -> Iterator[Packet]:
        media = self.media
        for _ in range(_MAX_READ_ERRORS):
            try:
                for packet in media.container.demux(media.stream):
                    # Count the bytes skipped before each packet, since demuxers pass over damage without an error.
                    self._skipped_bytes = 0
                    if packet.pos is not None:
                        self._skipped_bytes = packet.pos - self._next_byte
                        self._next_byte = packet.pos + (0 if media.format == "ogg" else packet.size)
                    yield packet
            except av.FFmpegError as error:
                # The Ogg demuxer raises PatchWelcomeError when a concatenated recording has another rate or layout.
                # That is this recording's end, and not damage.
                if media.format == "ogg" and isinstance(error, av.error.PatchWelcomeError):
                    return
                self._damage.note(self.clock, self.clock)
            except IndexError:
                # PyAV raises IndexError when a new stream appears in the middle of a broadcast.
                # That is not damage, so demuxing goes on.
                continue
            else:
                return
        self._damage.note(self.clock, max(self.clock, media.seconds or 0))

    def _follow_timestamp(self, time: float) -> None:
        """Move the clock across a gap in the timestamps, and note the gap as damage if audio was lost in it."""
        format = self.media.format
        if self._origin is None:
            self._origin = time - self.clock
        gap = time - self._origin - self.clock
        # FLAC's timestamps count samples, so they have no jitter.
        tolerance = self._tick / 2 if format == "flac" else _JITTER_SECONDS
        if gap < -1 or (format in _BROADCAST_FORMATS and self.has_audio and gap > _CLOCK_JUMP_SECONDS):
            self._origin += gap
        elif gap > tolerance:
            lost_bytes = format == "asf" or self._seconds_in(self._skipped_bytes) > gap / 4
            is_lost = format in _GAPLESS_FORMATS or (gap > _AUDIBLE_SECONDS and lost_bytes)
            self._skip(gap, is_damage=self.has_audio and is_lost)

    def _skip_packet(self, packet: Packet) -> None:
        """Advance the clock past a packet that can't be decoded, so that later audio keeps its time."""
        # FFmpeg can't decode the short AMR frames that phones send during pauses, but they are silence and not damage.
        is_pause = self.media.codec.startswith("amr") and packet.size <= _AMR_SILENCE_BYTES
        is_damage = not (is_pause or bytes(packet).startswith(TAGS))
        seconds = (packet.duration or 0) * self._tick
        if self.media.format in _UNTIMED_FORMATS and self._good_bytes and is_damage:
            # FFmpeg's parser hands over a whole damaged span as one packet, so only its size gives its duration.
            seconds = self._seconds_in(packet.size)
        self._skip(seconds, is_damage=is_damage)

    def _seconds_in(self, size: int) -> float:
        """The seconds of audio in `size` bytes, at the mean bit rate so far."""
        return size * self._good_seconds / self._good_bytes if self._good_bytes else 0

    def _skip(self, seconds: float, *, is_damage: bool) -> None:
        whole_frames = round(seconds / self._frame_seconds) * self._frame_seconds if self.has_audio else 0
        if abs(seconds - whole_frames) <= self._tick:
            seconds = whole_frames  # Snap to whole frames, since Matroska rounds its times to milliseconds.
        if is_damage:
            self._damage.note(self.clock, self.clock + seconds)
        self.clock += seconds
