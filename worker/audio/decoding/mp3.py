"""Decoding an MP3 without FFmpeg's demuxer.

That demuxer can't seek exactly, and hands over one frame at a time, which adds a third to the cost of decoding.
"""

import bisect
from collections.abc import Iterator
from contextlib import suppress

import av

from speechfleet.worker.audio.decoding.container import Media
from speechfleet.worker.audio.decoding.damage import Damage
from speechfleet.worker.audio.decoding.decoder import Decoded, Decoder
from speechfleet.worker.audio.decoding.mp3_frames import Frames, Framing, Place, Stretch

_INDEX_SECONDS = 60
#: The bit rate is constant if the first frame's rate and the file's size give the length to within this.
_CONSTANT_SECONDS = 0.1
#: How far padding can move a frame from where the mean size puts it.
_PADDING_BYTES = 2


class Mp3Decoder(Decoder):
    def __init__(self, media: Media, damage: Damage, clock: float = 0) -> None:
        super().__init__(media, damage, clock)
        self._frames = Frames(media.file.peek, media.file.size)
        # FFmpeg has passed over the tags and the Xing frame, and has read the encoder's delay from the latter.
        offset, framing = self._frames.find(next((packet.pos or 0 for packet in self._packets()), 0))
        self._delay = (media.stream.start_time or 0) * self._tick
        #: Places from which to count frames, about a minute apart. Their seconds include the delay.
        self._index = [Place(0, offset, offset, framing)] if framing else []
        self._place = self._index[0] if framing else None
        self._constant_size: float | None = None

    def decode(self) -> Iterator[Decoded]:
        before = b""
        for stretch in self._frames.walk(self._place) if self._place else ():
            start, self.clock = stretch.start.seconds - self._delay, stretch.end.seconds - self._delay
            if not stretch.frames:
                self._damage.note(max(0, start), self.clock)
                continue
            data = self._frames.read(stretch.start.offset, stretch.end.offset)
            if len(frames := self._decode_frames(data, stretch.start.framing)) == stretch.frames:
                yield start, frames
            else:
                yield from self._decode_singly(stretch, data, before)
            before = data

    def can_seek(self, seconds: float) -> bool:
        if first := self._place:
            size = first.framing.sizes[self._frames.read(first.offset, first.offset + 3)[2] >> 4]
            by_size = (self.media.file.size - first.offset) / size * first.framing.seconds - self._delay
            self._constant_size = size if abs(by_size - seconds) < _CONSTANT_SECONDS else None
        return first is not None

    def seek(self, seconds: float) -> bool:
        self._place = self._jump(seconds) or self._count_to(seconds)
        self.media.stream.codec_context.flush_buffers()
        self.has_sound = True
        return True

    def count_seconds(self) -> float:
        stretches = self._frames.walk(self._place) if self._place else ()
        return max((stretch.end.seconds - self._delay for stretch in stretches), default=0)

    def _jump(self, seconds: float) -> Place | None:
        """At a constant bit rate a frame's offset follows from its time, so the bytes before it need no reading."""
        if self._constant_size is None:
            return None
        first = self._index[0]
        count = int(seconds / first.framing.seconds)
        expected = round(first.offset + count * self._constant_size)
        offset, framing = self._frames.find(expected - _PADDING_BYTES)
        is_there = framing is first.framing and offset <= expected + _PADDING_BYTES
        return first._replace(seconds=count * first.framing.seconds, offset=offset) if is_there else None

    def _count_to(self, seconds: float) -> Place:
        place = self._index[bisect.bisect(self._index, seconds, key=lambda each: each.seconds) - 1]
        for stretch in self._frames.walk(place):
            if stretch.start.seconds > seconds:
                break
            place = stretch.start
            if place.seconds > self._index[-1].seconds + _INDEX_SECONDS:
                self._index.append(place)
        return place

    def _decode_frames(self, data: bytes, framing: Framing) -> list[av.AudioFrame]:
        # A packet that is made from bytes lacks the padding that the codec may read into.
        packet = av.Packet(len(data))
        packet.update(data)
        with suppress(av.FFmpegError):
            if frames := self.media.stream.codec_context.decode(packet):
                # After a change of sample rate, the codec labels one more frame with the old rate.
                frames[0].sample_rate = round(frames[0].samples / framing.seconds)
                self.has_sound = True
                return frames
        return []

    def _decode_singly(self, stretch: Stretch, data: bytes, before: bytes) -> Iterator[Decoded]:
        """The codec leaves a bad frame out of a batch without saying which. `before` restores its state."""
        self.media.stream.codec_context.flush_buffers()
        framing = stretch.start.framing
        if before:
            self._decode_frames(before, framing)
        for number, frame in enumerate(framing.one.findall(data) or [data]):
            start = stretch.start.seconds - self._delay + number * framing.seconds
            if frames := self._decode_frames(frame, framing):
                yield start, frames
            else:
                self._damage.note(max(0, start), start + framing.seconds)
