"""Reading a recording as a stream, with every sample at its true time."""

import math
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing

import numpy as np

from speechfleet.contract.limits import check_audio_seconds
from speechfleet.worker.audio.decoding.container import bad_audio, open_media
from speechfleet.worker.audio.decoding.converter import PADDING_SECONDS, RUN_SECONDS, Converter, Run
from speechfleet.worker.audio.decoding.damage import Damage
from speechfleet.worker.audio.decoding.decoder import Decoder
from speechfleet.worker.audio.decoding.mp3 import Mp3Decoder
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.audio.source import Source

#: After a seek, a codec and the resampler need this long to give the samples that they would have given without it.
_LEAD_IN_SECONDS = 1
_MISSING_END_SECONDS = 0.5
#: Less than any frame, and more than the rounding of a time to a sample.
_GAP_SECONDS = 0.001


class Recording:
    """Iterate for the samples. Sound that is missing becomes silence, so later times stay right."""

    def __init__(self, source: Source, rate: int = RATE, channels: int | None = None) -> None:
        """With a number of `channels`, the samples have a column for each, and are not mixed down."""
        self._source, self._rate, self._channels = source, rate, channels
        self._files = ExitStack()
        self._decoder: Decoder | None = None
        self._damage = Damage()
        #: The number of the next sample.
        self.position = 0
        #: Whether `seek` can go anywhere but to the start. Known once it has been called.
        self.seeks = False

    @property
    def seconds(self) -> float:
        """How much has been read."""
        return self.position / self._rate

    def silence(self, count: int) -> Samples:
        return np.zeros((count, self._channels) if self._channels else count, np.float32)

    def damage(self, since: float = 0, until: float = math.inf) -> list[tuple[float, float]]:
        """The start and end of each stretch that is damaged or missing."""
        return self._damage.between(since, until)

    def __iter__(self) -> Generator[Samples, None, None]:
        with closing(self):
            self.seek(0)
            yield from self.runs()

    def seek(self, sample: int) -> int:
        """Go to this sample if that can be done exactly, and otherwise to the start. Returns the new position."""
        decoder = self._decoder
        if decoder is None or not (sample and self.seeks):
            decoder = self._open()
            self.seeks = decoder.can_seek(self._source.seconds)
        if sample and self.seeks and not decoder.seek(sample / self._rate - _LEAD_IN_SECONDS):
            decoder.media.file.check()
            self._open()
            self.seeks = False
        self.position = sample if self.seeks else 0
        self._damage.spans.clear()
        return self.position

    def runs(self) -> Iterator[Samples]:
        """The samples from where `seek` went. What is decoded before that, or twice, is dropped."""
        decoder, began = self._decoder, 0.0
        assert decoder is not None
        while True:
            for first, run in self._convert(decoder, began):
                decoder.media.file.check()
                yield from self._silence_until(first)
                if len(run := run[self.position - first :]):
                    yield self._counted(run)
            if not (start := decoder.next_recording()):
                break
            began = decoder.clock
            decoder = self._open(start, began)
        if self.position > (end := round(decoder.clock * self._rate)) + 1:
            self.position = end  # The seek went past the end.

    def close(self) -> None:
        self._decoder = None
        self._files.close()

    def _open(self, start: int = 0, clock: float = 0) -> Decoder:
        self.close()
        media = self._files.enter_context(open_media(self._source, start))
        self._decoder = (Mp3Decoder if media.is_mp3 else Decoder)(media, self._damage, clock)
        return self._decoder

    def _convert(self, decoder: Decoder, began: float) -> Iterator[Run]:
        converter: Converter | None = None
        for seconds, frames in decoder.decode():
            is_gap = converter is not None and abs(seconds - converter.end) > _GAP_SECONDS
            for frame in frames:
                if converter and not is_gap and converter.add(frame):
                    continue
                if converter:
                    seconds = seconds if is_gap else converter.end
                    yield from converter.finish()
                converter, is_gap = Converter(frame, seconds, self._rate, self._channels, self._damage), False
            if converter:
                yield from converter.drain()
        self._check_end(decoder, began)
        if converter:
            yield from converter.finish(decoder.clock)
        yield round(decoder.clock * self._rate), self.silence(0)

    def _check_end(self, decoder: Decoder, began: float) -> None:
        decoder.media.file.check()
        if not decoder.has_sound and not began and (self._damage.spans or decoder.clock <= 0):
            raise bad_audio(self._source.name, "holds no sound that can be decoded.")
        promised = began + (decoder.media.promised_seconds or 0)
        if promised > decoder.clock + _MISSING_END_SECONDS:
            self._damage.note(decoder.clock, promised)
        elif decoder.media.is_mp3 and promised and 0 < decoder.clock - promised < PADDING_SECONDS:
            decoder.clock = promised  # The rest is the encoder's padding.

    def _silence_until(self, sample: int) -> Iterator[Samples]:
        check_audio_seconds(sample / self._rate, self._source.name)
        while self.position < sample:
            yield self._counted(self.silence(min(RUN_SECONDS * self._rate, sample - self.position)))

    def _counted(self, run: Samples) -> Samples:
        self.position += len(run)
        check_audio_seconds(self.seconds, self._source.name)
        return run
