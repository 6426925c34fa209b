"""Qwen3's forced aligner. It reads a whole recording with its text, and names each word's start and end."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import transformers
from transformers.models.qwen3_asr.processing_qwen3_asr import FORCED_ALIGNER_LANGUAGES, LANGUAGE_CODE_TO_NAME

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import CtcSettings
from speechfleet.contract.requests import AlignRequest
from speechfleet.contract.results import JobWarning, Transcript, Word
from speechfleet.contract.words import word_spans
from speechfleet.worker.audio.loudness import LoudnessActivity
from speechfleet.worker.audio.parts import AudioPart
from speechfleet.worker.audio.recording import Recording
from speechfleet.worker.audio.samples import RATE, Samples, level
from speechfleet.worker.audio.source import Source
from speechfleet.worker.units.base import Output, Unit
from speechfleet.worker.units.pretrained import Batching, half_precision
from speechfleet.worker.units.segments import sentence_segments
from speechfleet.worker.units.torch_layers import inference

#: The model is made for five minutes. Nobody says this many words in them.
_MOST_SECONDS, _MOST_WORDS = 300, 3_000
_LANGUAGES = sorted(code for code, name in LANGUAGE_CODE_TO_NAME.items() if name in FORCED_ALIGNER_LANGUAGES)


@dataclass(frozen=True, eq=False)
class Piece:
    until: float
    progress: float
    warnings: list[JobWarning]
    #: The first part has the whole recording, and the model's own split of each word. The others have neither.
    sound: Samples | None = None
    words: Sequence[Sequence[str]] = ()


@dataclass(frozen=True)
class Timed:
    until: float
    warnings: list[JobWarning]
    #: The start, end and confidence of each word.
    words: list[tuple[float, float, float]] = field(default_factory=list)


class QwenAlignUnit(Unit[AlignRequest, AudioPart, Piece, Timed]):
    value_type = Timed
    piece_weight = 20

    def __init__(self, settings: CtcSettings, folder: Path, device: str) -> None:
        self._model = settings.model
        config = transformers.AutoConfig.from_pretrained(folder)
        if config.architectures != ["Qwen3ASRForTokenClassification"]:
            raise FleetError(
                "load_failed", f'{self._model} is a recogniser, not an aligner. Set kind = "transformers".'
            )
        self._processor = transformers.AutoProcessor.from_pretrained(folder)
        loader, dtype = transformers.AutoModelForTokenClassification, half_precision(device, config.dtype)
        self._network = loader.from_pretrained(folder, dtype=dtype).eval().to(device)
        self._batching = Batching(self._network.device, RATE)
        self.batch_size = self._batching.seconds
        # A missing library or a full device shows only when the model runs.
        self.decode([Piece(1, 1, [], np.zeros(RATE, np.float32), [["a"]])])

    def prepare(self, request: AlignRequest, part: AudioPart, done: Sequence[Timed]) -> Iterator[Piece]:
        if request.language not in (None, *_LANGUAGES):
            message = f"{self._model} aligns {', '.join(_LANGUAGES)}, and doesn't cover {request.language!r}."
            raise FleetError(
                "unsupported_language", f"{message} Use a ctc unit with a model of that language."
            )
        spans = word_spans(request.text)
        self._check_size(0, len(spans))
        excerpt = part.read(LoudnessActivity())
        self._check_size(excerpt.end, 0)
        if done:
            return
        if part.number:
            yield Piece(excerpt.end, part.share(excerpt, excerpt.end), excerpt.warnings)
            return
        sound = excerpt.samples if excerpt.place == "last" else self._whole(part.reader.source)
        words = [self._processor.split_words_for_alignment(request.text[first:last]) for first, last in spans]
        yield Piece(excerpt.end, part.share(excerpt, excerpt.end), excerpt.warnings, level(sound), words)

    def weight(self, piece: Piece) -> int:
        return 0 if piece.sound is None else 1 + len(piece.sound) // RATE

    def decode(self, pieces: Sequence[Piece]) -> list[Output[Timed]]:
        spoken = [(piece, piece.sound) for piece in pieces if piece.sound is not None and any(piece.words)]
        found = self._batching.run(
            self._align, [piece for piece, _ in spoken], [len(sound) for _, sound in spoken]
        )
        times = {piece: own for (piece, _), own in zip(spoken, found, strict=True)}
        return [
            Output(
                Timed(piece.until, piece.warnings, _by_word(piece.words, times.get(piece, []))),
                piece.progress,
            )
            for piece in pieces
        ]

    def finalize(self, request: AlignRequest, part: AudioPart, values: Sequence[Timed]) -> Transcript:
        text, spans, duration = request.text, word_spans(request.text), round(values[-1].until, 3)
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

    @inference()
    def _align(self, pieces: Sequence[Piece]) -> list[list[tuple[float, float, float]]]:
        network, mark = self._network, self._network.config.timestamp_token_id
        texts = [" ".join(each for word in piece.words for each in word) for piece in pieces]
        inputs, words = self._processor.prepare_forced_aligner_inputs(
            [piece.sound for piece in pieces], texts
        )
        logits = network(**inputs.to(network.device, network.dtype)).logits
        found = self._processor.decode_forced_alignment(logits, inputs["input_ids"], words, mark)
        sure = (
            own[tokens == mark].float().softmax(-1).amax(-1).view(-1, 2).mean(1).tolist()
            for own, tokens in zip(logits, inputs["input_ids"], strict=True)
        )
        return [
            [
                (each["start_time"], each["end_time"], probability)
                for each, probability in zip(own, probabilities, strict=True)
            ]
            for own, probabilities in zip(found, sure, strict=True)
        ]

    def _whole(self, source: Source) -> Samples:
        runs = []
        with closing((recording := Recording(source)).__iter__()) as reading:
            for run in reading:
                self._check_size(recording.seconds, 0)
                runs.append(run)
        return np.concatenate(runs)

    def _check_size(self, seconds: float, words: int) -> None:
        if seconds > _MOST_SECONDS or words > _MOST_WORDS:
            raise FleetError(
                "too_large",
                f"{self._model} aligns up to {_MOST_SECONDS // 60} minutes and {_MOST_WORDS:,} words. "
                "For more, use a model of wav2vec2's family, or transcribe with `words`.",
            )


def _by_word(
    words: Sequence[Sequence[str]], times: Sequence[tuple[float, float, float]]
) -> list[tuple[float, float, float]]:
    """The model may split a word, and has no place for one that is only punctuation."""
    found, at, end = [], 0, 0.0
    for word in words:
        own, at = times[at : at + len(word)], at + len(word)
        start, end = (own[0][0], own[-1][1]) if own else (end, end)
        found.append((start, end, round(sum(each[2] for each in own) / max(1, len(own)), 3)))
    return found
