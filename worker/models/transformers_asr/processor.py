"""The `transformers` kind's processor: from a part to windows, and from their text to a transcript."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import PipelineSettings
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import JobWarning, Segment, Transcript, Word
from speechfleet.contract.words import locate, word_spans
from speechfleet.worker.audio.encoding import resample
from speechfleet.worker.audio.samples import RATE, level
from speechfleet.worker.audio.whispering import WhisperingActivity
from speechfleet.worker.audio.windows import Window
from speechfleet.worker.models.base import Output
from speechfleet.worker.models.pieces import Piece
from speechfleet.worker.models.recognition.audio_part import AudioPart, AudioProcessor
from speechfleet.worker.models.recognition.recognizer import (
    Passage,
    Stretch,
    output,
    stretches,
    transcript,
    window_warning,
)
from speechfleet.worker.models.transformers_asr.adapter import Heard, Options

Item = tuple[Stretch, TranscribeRequest]


class PipelineProcessor(AudioProcessor[Item, Passage]):
    value_type = Passage

    def __init__(
        self, settings: PipelineSettings, takes: Sequence[str], rate: int, max_seconds: float
    ) -> None:
        """The model `takes` these options, and windows of up to `max_seconds` at its own sample `rate`."""
        self._settings, self._takes, self._rate = settings, takes, rate
        self._window_seconds = min(settings.window_seconds, max_seconds)
        self.voice = WhisperingActivity()

    def prepare(
        self, request: TranscribeRequest, part: AudioPart, done: Sequence[Passage]
    ) -> Iterator[tuple[Item, Piece | None]]:
        model, takes = self._settings.model, self._takes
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
        for stretch in stretches(part, done, self.voice, self._window_seconds, warnings):
            piece = None
            if stretch.window:
                sound = resample(level(stretch.window.samples), RATE, self._rate)
                piece = Piece((sound, options), stretch.weight)
            yield (stretch, request), piece

    def complete(self, item: Item, answer: Heard | None) -> Output[Passage]:
        return _output(*item, answer)

    def finalize(self, request: TranscribeRequest, part: AudioPart, values: Sequence[Passage]) -> Transcript:
        return transcript(self._settings.model, values, request.language, translated=False)


def _output(stretch: Stretch, request: TranscribeRequest, heard: Heard | None) -> Output[Passage]:
    if not ((window := stretch.window) and heard):
        return output(stretch)
    message = "The model reached its limit of tokens, so the text may be wrong or cut short"
    warnings = [window_warning(window, "unreliable_text", message)] if heard.is_cut else []
    if not (text := heard.text.strip()):
        return output(stretch, warnings=warnings)
    start, end = window.speech[0][0], window.speech[-1][1]
    words = _words(text, heard, window) if request.needs_words else []
    start, end = (words[0].start, words[-1].end) if words else (round(start, 3), round(end, 3))
    segment = Segment(start=start, end=end, text=text, words=words)
    return output(stretch, [(segment, request.language or heard.language)], warnings)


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
