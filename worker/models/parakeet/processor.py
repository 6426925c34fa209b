"""The `parakeet` kind's processor: from a part to windows, and from their tokens to a transcript."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speechfleet.contract.kinds import ParakeetSettings, describe_kind
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import JobWarning, Transcript
from speechfleet.contract.units import UnitInfo
from speechfleet.worker.audio.loudness import LoudnessVad
from speechfleet.worker.audio.vad import SileroVad
from speechfleet.worker.audio.windows import FRAME_SECONDS, Window
from speechfleet.worker.models.base import Output
from speechfleet.worker.models.parakeet.checkpoint import Checkpoint
from speechfleet.worker.models.parakeet.engine import EmittedToken, read_tokens
from speechfleet.worker.models.parakeet.second_pass import PreparedWindow, SecondPass
from speechfleet.worker.models.parakeet.vocabulary import Vocabulary
from speechfleet.worker.models.parakeet.words import to_segments
from speechfleet.worker.models.pieces import Piece, RunModel
from speechfleet.worker.models.recognition.audio_part import AudioPart, AudioProcessor
from speechfleet.worker.models.recognition.items import AudioItem, ItemTranscript, audio_items, output
from speechfleet.worker.models.recognition.transcripts import transcript
from speechfleet.worker.models.recognition.window_warnings import unread_speech_warning, window_warning
from speechfleet.worker.text.language import TextLanguageDetector

#: A window gets an `unreliable_text` warning if it has at least this many tokens and their mean probability is below
#: this. The cause is usually a language that the model doesn't know.
_MIN_JUDGED_TOKENS, _MIN_MEAN_PROBABILITY = 20, 0.75
#: Loud audio with no words gets an `unread_speech` warning if it lasts this long and the Silero VAD finds speech in it.
_MIN_UNREAD_SECONDS = 3
#: To check a gap between words for speech, the Silero VAD reads only this many frames: the stretch with most loud ones.
_VAD_SAMPLE_FRAMES = 24
#: In a window shorter than this, the model may mistake the language and write English in Cyrillic. So if the job names
#: its language, other alphabets are banned there.
_SHORT_SECONDS = 5


@dataclass(frozen=True)
class ParakeetItem:
    """An item, with what `complete` needs to run a second pass over its window."""

    audio_item: AudioItem
    prepared: PreparedWindow | None
    request: TranscribeRequest
    run_model: RunModel


class ParakeetProcessor(AudioProcessor[ParakeetItem, ItemTranscript]):
    value_type = ItemTranscript

    def __init__(self, settings: ParakeetSettings, folder: Path, fleet: Mapping[str, UnitInfo]) -> None:
        self._settings = settings
        self._fleet = fleet
        checkpoint = Checkpoint(folder)
        self._frame_seconds = checkpoint.frame_seconds
        self.vocabulary = Vocabulary(checkpoint)
        self.second_pass = SecondPass(self.vocabulary.texts, self._frame_seconds)
        languages = settings.languages or self.vocabulary.languages()
        self._info = describe_kind(settings.kind).model_copy(
            update=settings.abilities() | {"languages": languages}
        )
        self.vad = LoudnessVad()
        self._silero = SileroVad()
        # Loading the language identifier takes about a second, so a thread does it while the engine loads.
        loader = ThreadPoolExecutor(1)
        self._namer = loader.submit(TextLanguageDetector, languages)
        loader.shutdown(wait=False)

    def prepare(
        self, request: TranscribeRequest, part: AudioPart, done: Sequence[ItemTranscript]
    ) -> Iterator[tuple[ParakeetItem, Piece | None]]:
        model = self._settings.model
        self._info.check(model, request, self._fleet)
        warnings = []
        if request.prompt:
            message = f"{model} takes no prompt, so it had no effect on the text. Give names as keywords."
            warnings.append(JobWarning(code="option_ignored", message=message))
        keywords = tuple(
            each for each in request.keywords if self.vocabulary.letters.issuperset(each.lower())
        )
        if lost := len(request.keywords) - len(keywords):
            message = f"{lost} of {len(request.keywords)} keywords have characters that {model} can't write."
            warnings.append(JobWarning(code="keywords_cut", message=message))
        for audio_item in audio_items(part, done, self.vad, self._settings.window_seconds, warnings):
            window = audio_item.window
            if not window:
                yield ParakeetItem(audio_item, None, request, part.run_model), None
                continue
            language = request.language if window.seconds < _SHORT_SECONDS else None
            prepared = PreparedWindow.of(window.samples, keywords, language)
            yield ParakeetItem(audio_item, prepared, request, part.run_model), prepared.piece()

    def complete(self, item: ParakeetItem, answer: Any) -> Output[ItemTranscript]:
        window = item.audio_item.window
        prepared = item.prepared
        if not (window and prepared):
            return output(item.audio_item)
        (tokens,) = self.second_pass.fill_gaps([prepared], [read_tokens(answer)], item.run_model)
        segments = to_segments(
            tokens,
            self.vocabulary.decode([token.id for token in tokens]),
            window,
            self._frame_seconds,
            prepared.is_loud,
            with_words=item.request.needs_words or item.request.scores,
        )
        for segment in segments:
            if item.request.scores:
                confidences = [max(word.confidence or 0, 1e-3) for word in segment.words or ()]
                segment.avg_logprob = round(float(np.log(confidences).mean()), 4)
            if not item.request.needs_words:
                segment.words = []
        warnings = list(self._warnings(window, prepared, tokens))
        return output(item.audio_item, [(segment, None) for segment in segments], warnings)

    def finalize(
        self, request: TranscribeRequest, part: AudioPart, values: Sequence[ItemTranscript]
    ) -> Transcript:
        result = transcript(self._settings.model, values, request.language, translated=False)
        result.language = request.language or self._namer.result()(result.text)
        return result

    def _has_speech(self, window: Window, is_loud: NDArray[np.bool_]) -> bool:
        start = int(np.convolve(is_loud, np.ones(_VAD_SAMPLE_FRAMES), "valid").argmax())
        probabilities = self._silero.probabilities(window.frames(start, start + _VAD_SAMPLE_FRAMES).samples)
        return bool((probabilities > 0.5).mean() > 0.5)

    def _warnings(
        self, window: Window, prepared: PreparedWindow, tokens: Sequence[EmittedToken]
    ) -> Iterator[JobWarning]:
        probabilities = [token.probability for token in tokens]
        if len(tokens) >= _MIN_JUDGED_TOKENS and np.mean(probabilities) < _MIN_MEAN_PROBABILITY:
            message = (
                "The model was unsure of its words. The speech may be unclear, or in a language that it lacks"
            )
            yield window_warning(window, "unreliable_text", message)
        for gap in self.second_pass.gaps(prepared, tokens):
            first = round(gap.first * self._frame_seconds / FRAME_SECONDS)
            last = round(gap.last * self._frame_seconds / FRAME_SECONDS)
            unread = window.frames(first, last)
            is_loud = prepared.is_loud[first:last]
            if unread.seconds >= _MIN_UNREAD_SECONDS and self._has_speech(unread, is_loud):
                yield unread_speech_warning(unread)
