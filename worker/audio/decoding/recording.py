"""Reading a recording as a stream, with every sample at its true time."""

import math
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing

import numpy as np

from speechfleet.contract.limits import check_audio_seconds
from speechfleet.worker.audio.decoding.container import bad_audio, open_media
from speechfleet.worker.audio.decoding.converter import CHUNK_SECONDS, PADDING_SECONDS, Chunk, Converter
from speechfleet.worker.audio.decoding.damage import Damage
from speechfleet.worker.audio.decoding.decoder import PacketDecoder
from speechfleet.worker.audio.decoding.mp3 import Mp3Decoder
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.audio.source import Source

#: A seek lands this much early, since the codec and the resampler need that long to settle.
_LEAD_IN_SECONDS = 1
#: A recording that ends this much sooner than its header says is reported as truncated.
_MISSING_END_SECONDS = 0.5
#: A jump between frames counts as a gap from this size on: less than any frame, but more than a rounding error.
_GAP_SECONDS = 0.001


class Recording:
    """An iterable of a recording's samples, in chunks. Missing audio becomes silence, so later times stay right."""

    def __init__(self, source: Source, rate: int = RATE, channels: int | None = None) -> None:
        """With a number of `channels`, the samples have a column for each, and are not mixed down."""
        self._source = source
        self._rate = rate
        self._channels = channels
        self._files = ExitStack()
        self._decoder: PacketDecoder | None = None
        self._damage = Damage()
        #: The numbers of the 10 s chunks since the last seek in which the mixdown has two speakers at once.
        self.overlaps: set[int] = set()
        #: The index of the next sample to be read.
        self.position = 0
        #: Whether `seek` can go anywhere but to the start. The value is known only after the first `seek`.
        self.is_seekable = False

    @property
    def seconds(self) -> float:
        """The seconds of audio before the read position."""
        return self.position / self._rate

    def silence(self, count: int) -> Samples:
        return np.zeros((count, self._channels) if self._channels else count, np.float32)

    def damage(self, since: float = 0, until: float = math.inf) -> list[tuple[float, float]]:
        """The damaged or missing spans between two times, in seconds."""
        return self._damage.between(since, until)

    def __iter__(self) -> Generator[Samples, None, None]:
        with closing(self):
            self.seek(0)
            yield from self.chunks()

    def seek(self, sample: int) -> int:
        """Go to `sample` if that can be done exactly, and otherwise to the start. Returns the new position."""
        decoder = self._decoder
        if decoder is None or not (sample and self.is_seekable):
            decoder = self._open()
            self.is_seekable = decoder.can_seek(self._source.seconds)
        if sample and self.is_seekable and not decoder.seek(sample / self._rate - _LEAD_IN_SECONDS):
            decoder.media.file.check()
            self._open()
            self.is_seekable = False
        self.position = sample if self.is_seekable else 0
        self._damage.spans.clear()
        self.overlaps.clear()
        return self.position

    def chunks(self) -> Iterator[Samples]:
        """Yield the samples from the position that `seek` set, dropping decoded audio that is earlier or overlaps."""
        decoder = self._decoder
        began = 0.0
        assert decoder is not None
        while True:
            for first, chunk in self._convert(decoder, began):
                decoder.media.file.check()
                yield from self._silence_until(first)
                chunk = chunk[self.position - first :]
                if len(chunk):
                    yield self._advance_past(chunk)
            start = decoder.next_recording()
            if not start:
                break
            began = decoder.clock
            decoder = self._open(start, began)
        end = round(decoder.clock * self._rate)
        if self.position > end + 1:
            self.position = end  # The seek went past the end.

    def close(self) -> None:
        self._decoder = None
        self._files.close()

    def _open(self, start: int = 0, clock: float = 0) -> PacketDecoder:
        self.close()
        media = self._files.enter_context(open_media(self._source, start))
        decoder_class = Mp3Decoder if media.is_mp3 else PacketDecoder
        self._decoder = decoder_class(media, self._damage, clock)
        return self._decoder

    def _convert(self, decoder: PacketDecoder, began: float) -> Iterator[Chunk]:
        """Convert the decoder's frames, with a new `Converter` after each gap or change of rate or layout."""
        converter: Converter | None = None
        for seconds, frames in decoder.decode():
            is_gap = converter is not None and abs(seconds - converter.end) > _GAP_SECONDS
            for frame in frames:
                if converter and not is_gap and converter.add(frame):
                    continue
                if converter:
                    seconds = seconds if is_gap else converter.end
                    yield from converter.finish()
                converter = Converter(frame, seconds, self._rate, self._channels, self._damage, self.overlaps)
                is_gap = False
            if converter:
                yield from converter.drain()
        self._check_end(decoder, began)
        if converter:
            yield from converter.finish(decoder.clock)
        yield round(decoder.clock * self._rate), self.silence(0)

    def _check_end(self, decoder: PacketDecoder, began: float) -> None:
        decoder.media.file.check()
        if not decoder.has_audio and not began and (self._damage.spans or decoder.clock <= 0):
            raise bad_audio(self._source.name, "holds no audio that can be decoded.")
        promised = began + (decoder.media.promised_seconds or 0)
        if promised > decoder.clock + _MISSING_END_SECONDS:
            self._damage.note(decoder.clock, promised)
        elif decoder.media.is_mp3 and promised and 0 < decoder.clock - promised < PADDING_SECONDS:
            decoder.clock = promised  # What was decoded past the promised end is the encoder's padding.

    def _silence_until(self, sample: int) -> Iterator[Samples]:
        check_audio_seconds(sample / self._rate, self._source.name)
        while self.position < sample:
            yield self._advance_past(self.silence(min(CHUNK_SECONDS * self._rate, sample - self.position)))

    def _advance_past(self, chunk: Samples) -> Samples:
        self.position += len(chunk)
        check_audio_seconds(self.seconds, self._source.name)
        return chunk
