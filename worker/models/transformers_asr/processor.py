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
from speechfleet.worker.audio.thorough_vad import ThoroughVad
from speechfleet.worker.audio.windows import Window
from speechfleet.worker.models.base import Output
from speechfleet.worker.models.pieces import Piece
from speechfleet.worker.models.recognition.audio_part import AudioPart, AudioProcessor
from speechfleet.worker.models.recognition.items import AudioItem, ItemTranscript, audio_items, output
from speechfleet.worker.models.recognition.transcripts import transcript
from speechfleet.worker.models.recognition.window_warnings import window_warning
from speechfleet.worker.models.transformers_asr.adapter import RecognizedText, RecognizerOptions

_ItemWithRequest = tuple[AudioItem, TranscribeRequest]


class PipelineProcessor(AudioProcessor[_ItemWithRequest, ItemTranscript]):
    value_type = ItemTranscript

    def __init__(
        self, settings: PipelineSettings, supported_options: Sequence[str], rate: int, max_seconds: float
    ) -> None:
        """The model takes windows of up to `max_seconds`, at the sample rate `rate`."""
        self._settings = settings
        self._supported_options = supported_options
        self._rate = rate
        self._window_seconds = min(settings.window_seconds, max_seconds)
        self.vad = ThoroughVad()

    def prepare(
        self, request: TranscribeRequest, part: AudioPart, done: Sequence[ItemTranscript]
    ) -> Iterator[tuple[_ItemWithRequest, Piece | None]]:
        model = self._settings.model
        supported_options = self._supported_options
        if request.translate:
            raise FleetError(
                "invalid_request", f"{model} can't translate in a transformers unit. Use a whisper unit."
            )
        asked: dict[str, Any] = {
            "language": request.language,
            "prompt": request.prompt,
            "keywords": tuple(request.keywords),
        }
        warnings = []
        for option, value in (asked | {"scores": request.scores}).items():
            if value and option not in supported_options:
                message = f"{model} takes no {option}, so it had no effect on the text."
                warnings.append(JobWarning(code="option_ignored", message=message))
        asked["words"] = request.needs_words
        if request.needs_words and "words" not in supported_options:
            message = f"{model} gives no word times, so the words are spread evenly over the speech."
            warnings.append(JobWarning(code="rough_times", message=message))
        options = RecognizerOptions(
            **{option: value for option, value in asked.items() if option in supported_options}
        )
        for item in audio_items(part, done, self.vad, self._window_seconds, warnings):
            piece = None
            if item.window:
                samples = resample(level(item.window.samples), RATE, self._rate)
                piece = Piece((samples, options), item.weight)
            yield (item, request), piece

    def complete(self, item: _ItemWithRequest, answer: RecognizedText | None) -> Output[ItemTranscript]:
        return _output(*item, answer)

    def finalize(
        self, request: TranscribeRequest, part: AudioPart, values: Sequence[ItemTranscript]
    ) -> Transcript:
        return transcript(self._settings.model, values, request.language, translated=False)


def _output(
    item: AudioItem, request: TranscribeRequest, answer: RecognizedText | None
) -> Output[ItemTranscript]:
    window = item.window
    if not (window and answer):
        return output(item)
    message = "The model reached its limit of tokens, so the text may be wrong or cut short"
    warnings = [window_warning(window, "unreliable_text", message)] if answer.is_cut else []
    text = answer.text.strip()
    if not text:
        return output(item, warnings=warnings)
    words = _words(text, answer, window) if request.needs_words else []
    if words:
        start, end = words[0].start, words[-1].end
    else:
        start, end = round(window.speech[0][0], 3), round(window.speech[-1][1], 3)
    segment = Segment(start=start, end=end, text=text, words=words)
    return output(item, [(segment, request.language or answer.language)], warnings)


def _words(text: str, answer: RecognizedText, window: Window) -> list[Word]:
    """The timed words of `text`. If the model gives no times, words are spread over the speech by their lengths."""
    if spans := locate([word for word, *_ in answer.words], text):
        times = window.start + np.array([own for _, *own in answer.words])
    else:
        spans = word_spans(text)
        start, end = window.speech[0][0], window.speech[-1][1]
        times = start + np.array(spans) * (end - start) / len(text)
    return [
        Word(word=text[first:last], start=start, end=end)
        for (first, last), (start, end) in zip(spans, times.round(3).tolist(), strict=True)
    ]
