"""The processor for Qwen3's forced aligner. A job's first part sends the model the whole recording and text."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np

from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import AlignRequest
from speechfleet.contract.results import JobWarning, Transcript, Word
from speechfleet.contract.words import word_spans
from speechfleet.worker.audio.decoding.recording import Recording
from speechfleet.worker.audio.loudness import LoudnessVad
from speechfleet.worker.audio.samples import RATE, Samples, level
from speechfleet.worker.audio.source import Source
from speechfleet.worker.models.base import Output
from speechfleet.worker.models.pieces import Piece
from speechfleet.worker.models.recognition.audio_part import AudioPart, AudioProcessor
from speechfleet.worker.models.recognition.segments import sentence_segments

#: Qwen3's aligner is made for recordings of up to five minutes.
_MAX_SECONDS = 300
#: A text with more words than this can't be spoken in five minutes.
_MAX_WORDS = 3_000

#: A word's start, end and confidence.
WordTime = tuple[float, float, float]


@dataclass(frozen=True)
class AlignedPart:
    until: float
    warnings: list[JobWarning]
    words: list[WordTime] = field(default_factory=list)


class QwenAlignProcessor(AudioProcessor[Output[AlignedPart], AlignedPart]):
    value_type = AlignedPart

    def __init__(self, model: str, languages: Sequence[str]) -> None:
        self._model = model
        self._languages = languages
        self.vad = LoudnessVad()

    def prepare(
        self, request: AlignRequest, part: AudioPart, done: Sequence[AlignedPart]
    ) -> Iterator[tuple[Output[AlignedPart], Piece | None]]:
        if request.language not in (None, *self._languages):
            message = (
                f"{self._model} aligns {', '.join(self._languages)}, and doesn't cover {request.language!r}."
            )
            raise FleetError(
                "unsupported_language", f"{message} Use a ctc unit with a model of that language."
            )
        spans = word_spans(request.text)
        decoded = part.decoded
        self._check_size(decoded.end, len(spans))
        if done:
            return
        piece = None
        if not part.number:
            samples = decoded.samples if decoded.place == "last" else self._read_whole(part.source)
            words = [request.text[first:last] for first, last in spans]
            piece = Piece((level(samples), words), 1 + len(samples) // RATE)
        yield Output(AlignedPart(decoded.end, decoded.warnings), part.progress_at(decoded.end)), piece

    def complete(self, item: Output[AlignedPart], answer: list[WordTime] | None) -> Output[AlignedPart]:
        return Output(replace(item.value, words=answer or []), item.progress)

    def finalize(self, request: AlignRequest, part: AudioPart, values: Sequence[AlignedPart]) -> Transcript:
        text = request.text
        spans = word_spans(text)
        duration = round(values[-1].until, 3)
        words = [
            Word(
                word=text[first:last],
                start=min(start, duration),
                end=min(end, duration),
                confidence=confidence,
            )
            for (first, last), (start, end, confidence) in zip(spans, values[0].words, strict=True)
        ]
        return Transcript(
            model=self._model,
            text=" ".join(text.split()),
            language=request.language,
            duration=duration,
            segments=list(sentence_segments(text, spans, words)),
            warnings=[warning for value in values for warning in value.warnings],
        )

    def _read_whole(self, source: Source) -> Samples:
        blocks = []
        recording = Recording(source)
        with closing(recording.__iter__()) as reading:
            for block in reading:
                self._check_size(recording.seconds, 0)
                blocks.append(block)
        return np.concatenate(blocks)

    def _check_size(self, seconds: float, words: int) -> None:
        if seconds > _MAX_SECONDS or words > _MAX_WORDS:
            raise FleetError(
                "too_large",
                f"{self._model} aligns up to {_MAX_SECONDS // 60} minutes and {_MAX_WORDS:,} words. "
                "For more, use a model of wav2vec2's family, or transcribe with `words`.",
            )
