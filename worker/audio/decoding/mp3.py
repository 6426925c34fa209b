"""Decoding an MP3 without FFmpeg's demuxer.

That demuxer can't seek exactly, and hands over one frame at a time, which adds a third to the cost of decoding.
"""

import bisect
from collections.abc import Iterable, Iterator
from contextlib import suppress

import av

from speechfleet.worker.audio.decoding.container import Media
from speechfleet.worker.audio.decoding.damage import Damage
from speechfleet.worker.audio.decoding.decoder import PacketDecoder, TimedFrames
from speechfleet.worker.audio.decoding.mp3_frames import FrameGroup, FramePosition, FrameScanner, Framing

#: The time between two entries of the seek index.
_INDEX_SECONDS = 60
#: An MP3 counts as constant bit rate (CBR) if the duration that follows from its size and its first frame's bit rate is
#: within this of the measured duration.
_CBR_TOLERANCE_SECONDS = 0.1
#: Padding can move a frame this many bytes from the offset that the mean frame size gives.
_PADDING_BYTES = 2


class Mp3Decoder(PacketDecoder):
    def __init__(self, media: Media, damage: Damage, clock: float = 0) -> None:
        super().__init__(media, damage, clock)
        self._scanner = FrameScanner(media.file.peek, media.file.size)
        # FFmpeg's demuxer is used only to find the first audio frame. It skips the tags and the Xing frame, and reads
        # the encoder's delay from the Xing frame.
        first_offset = next((packet.pos or 0 for packet in self._packets()), 0)
        offset, framing = self._scanner.find(first_offset)
        self._delay = (media.stream.start_time or 0) * self._tick
        #: The seek index: known frame positions, about a minute apart. Their seconds include the encoder's delay.
        self._index = [FramePosition(0, offset, offset, framing)] if framing else []
        self._position = self._index[0] if framing else None
        self._constant_frame_bytes: float | None = None

    def decode(self) -> Iterator[TimedFrames]:
        before = b""
        for group in self._remaining_groups():
            start = group.start.seconds - self._delay
            self.clock = group.end.seconds - self._delay
            if not group.frames:
                self._damage.note(max(0, start), self.clock)
                continue
            data = self._scanner.read(group.start.offset, group.end.offset)
            frames = self._decode_frames(data, group.start.framing)
            if len(frames) == group.frames:
                yield start, frames
            else:
                yield from self._decode_singly(group, data, before)
            before = data

    def can_seek(self, seconds: float) -> bool:
        if first := self._position:
            size = first.framing.sizes[self._scanner.read(first.offset, first.offset + 3)[2] >> 4]
            by_size = (self.media.file.size - first.offset) / size * first.framing.seconds - self._delay
            self._constant_frame_bytes = size if abs(by_size - seconds) < _CBR_TOLERANCE_SECONDS else None
        return first is not None

    def seek(self, seconds: float) -> bool:
        self._position = self._jump(seconds) or self._count_to(seconds)
        self.media.stream.codec_context.flush_buffers()
        self.has_audio = True
        return True

    def count_seconds(self) -> float:
        return max((group.end.seconds - self._delay for group in self._remaining_groups()), default=0)

    def _remaining_groups(self) -> Iterable[FrameGroup]:
        return self._scanner.walk(self._position) if self._position else ()

    def _jump(self, seconds: float) -> FramePosition | None:
        """The frame at `seconds`, found by arithmetic alone. None if the bit rate varies or no frame is there."""
        if self._constant_frame_bytes is None:
            return None
        first = self._index[0]
        count = int(seconds / first.framing.seconds)
        expected = round(first.offset + count * self._constant_frame_bytes)
        offset, framing = self._scanner.find(expected - _PADDING_BYTES)
        is_there = framing is first.framing and offset <= expected + _PADDING_BYTES
        return first._replace(seconds=count * first.framing.seconds, offset=offset) if is_there else None

    def _count_to(self, seconds: float) -> FramePosition:
        """Find the frame at `seconds` by scanning from the seek index's nearest earlier entry. Extends the index."""
        position = self._index[bisect.bisect(self._index, seconds, key=lambda each: each.seconds) - 1]
        for group in self._scanner.walk(position):
            if group.start.seconds > seconds:
                break
            position = group.start
            if position.seconds > self._index[-1].seconds + _INDEX_SECONDS:
                self._index.append(position)
        return position

    def _decode_frames(self, data: bytes, framing: Framing) -> list[av.AudioFrame]:
        # Allocate the packet and copy into it, since `av.Packet(data)` lacks the padding that the codec may read into.
        packet = av.Packet(len(data))
        packet.update(data)
        with suppress(av.FFmpegError):
            if frames := self.media.stream.codec_context.decode(packet):
                # Correct the first frame's sample rate, since after a change of rate the codec
                # still reports the old one.
                frames[0].sample_rate = round(frames[0].samples / framing.seconds)
                self.has_audio = True
                return frames
        return []

    def _decode_singly(self, group: FrameGroup, data: bytes, before: bytes) -> Iterator[TimedFrames]:
        """Decode a group frame by frame, since the codec drops a bad frame from a group without saying which.

        `before` is the previous group's data, which is decoded first to restore the codec's state.
        """
        self.media.stream.codec_context.flush_buffers()
        framing = group.start.framing
        if before:
            self._decode_frames(before, framing)
        for number, frame in enumerate(framing.one_frame.findall(data) or [data]):
            start = group.start.seconds - self._delay + number * framing.seconds
            if frames := self._decode_frames(frame, framing):
                yield start, frames
            else:
                self._damage.note(max(0, start), start + framing.seconds)
