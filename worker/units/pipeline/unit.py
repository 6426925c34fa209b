"""The `transformers` kind's three steps, and its choice of a way to run the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import PipelineSettings
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import JobWarning, Segment, Transcript, Word
from speechfleet.contract.words import locate, word_spans
from speechfleet.worker.audio.encoding import resample
from speechfleet.worker.audio.parts import AudioPart
from speechfleet.worker.audio.samples import RATE, Samples, level
from speechfleet.worker.audio.whispering import WhisperingActivity
from speechfleet.worker.audio.windows import Window
from speechfleet.worker.units.base import Decoded, LoadContext, Output, Unit
from speechfleet.worker.units.pipeline.ctc import CtcRecognizer
from speechfleet.worker.units.pipeline.generative import GenerativeRecognizer
from speechfleet.worker.units.pipeline.models import Heard, Model, Options
from speechfleet.worker.units.pretrained import begin_loading
from speechfleet.worker.units.recognizer import (
    Passage,
    Stretch,
    output,
    stretches,
    transcript,
    window_warning,
)


@dataclass(frozen=True, eq=False)
class Piece:
    stretch: Stretch
    #: At the model's rate. Empty where the stretch has no speech.
    sound: Samples
    options: Options
    request: TranscribeRequest


class PipelineUnit(Unit[TranscribeRequest, AudioPart, Piece, Passage]):
    value_type = Passage
    piece_weight = 20

    def __init__(self, settings: PipelineSettings, context: LoadContext) -> None:
        self._settings = settings
        self.model = _open_model(begin_loading(settings, context), context.device)
        self.batch_size, self._voice = self.model.batching.seconds, WhisperingActivity()
        # A missing library or a full device shows only when the model runs.
        silence = np.zeros(self.model.batching.rate // 2, np.float32)
        try:
            self.model([silence], Options())
        except FleetError:
            self.model([silence], Options(language="en"))  # Some must be told a language.

    def prepare(
        self, request: TranscribeRequest, part: AudioPart, done: Sequence[Passage]
    ) -> Iterator[Piece]:
        model, takes = self._settings.model, self.model.takes
        if request.translate:
            raise FleetError(
                "invalid_request", f"{model} can't translate in a transformers unit. Use a whisper unit."
            )
        asked: dict[str, Any] = {
            "language": request.language,
            "prompt": request.prompt,
            "keywords": tuple(request.keywords),
        }
        warnings = [
            JobWarning(
                code="option_ignored", message=f"{model} takes no {option}, so it had no effect on the text."
            )
            for option, value in (asked | {"scores": request.scores}).items()
            if value and option not in takes
        ]
        asked["words"] = request.needs_words
        if request.needs_words and "words" not in takes:
            message = f"{model} gives no word times, so the words are spread evenly over the speech."
            warnings.append(JobWarning(code="rough_times", message=message))
        options = Options(**{option: value for option, value in asked.items() if option in takes})
        seconds = min(self._settings.window_seconds, self.model.most_seconds)
        for stretch in stretches(part, done, self._voice, seconds, warnings):
            sound = np.zeros(0, np.float32)
            if stretch.window:
                sound = resample(level(stretch.window.samples), RATE, self.model.batching.rate)
            yield Piece(stretch, sound, options, request)

    def weight(self, piece: Piece) -> int:
        return piece.stretch.weight

    def decode(self, pieces: Sequence[Piece]) -> list[Decoded[Passage]]:
        groups: dict[Options, list[Piece]] = {}
        for piece in pieces:
            if piece.stretch.window:
                groups.setdefault(piece.options, []).append(piece)
        heard: dict[Piece, Heard] = {}
        for options, group in groups.items():
            heard.update(zip(group, self.model([piece.sound for piece in group], options), strict=True))
        return [partial(_output, piece, heard.get(piece)) for piece in pieces]

    def finalize(self, request: TranscribeRequest, part: AudioPart, values: Sequence[Passage]) -> Transcript:
        return transcript(self._settings.model, values, request.language, translated=False)


def _open_model(folder: Path, device: str) -> Model:
    config = transformers.AutoConfig.from_pretrained(folder)
    is_ctc = type(config) in transformers.MODEL_FOR_CTC_MAPPING
    return CtcRecognizer(folder, device) if is_ctc else GenerativeRecognizer(folder, config, device)


def _output(piece: Piece, heard: Heard | None) -> Output[Passage]:
    if not ((window := piece.stretch.window) and heard):
        return output(piece.stretch)
    message = "The model reached its limit of tokens, so the text may be wrong or cut short"
    warnings = [window_warning(window, "unreliable_text", message)] if heard.is_cut else []
    if not (text := heard.text.strip()):
        return output(piece.stretch, warnings=warnings)
    start, end = window.speech[0][0], window.speech[-1][1]
    words = _words(text, heard, window) if piece.request.needs_words else []
    start, end = (words[0].start, words[-1].end) if words else (round(start, 3), round(end, 3))
    segment = Segment(start=start, end=end, text=text, words=words)
    return output(piece.stretch, [(segment, piece.request.language or heard.language)], warnings)


def _words(text: str, heard: Heard, window: Window) -> list[Word]:
    """Where the model gives no times, the words are spread over the speech by their lengths."""
    if spans := locate([word for word, *_ in heard.words], text):
        times = window.start + np.array([own for _, *own in heard.words])
    else:
        spans, start, end = word_spans(text), window.speech[0][0], window.speech[-1][1]
        times = start + np.array(spans) * (end - start) / len(text)
    return [
        Word(word=text[first:last], start=start, end=end)
        for (first, last), (start, end) in zip(spans, times.round(3).tolist(), strict=True)
    ]
