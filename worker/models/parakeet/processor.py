"""The `parakeet` kind's processor: from a part to windows, and from their tokens to a transcript."""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import ParakeetSettings, describe_kind
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import JobWarning, Transcript
from speechfleet.contract.units import UnitInfo
from speechfleet.host.text_language import TextLanguageDetector
from speechfleet.worker.audio.loudness import LoudnessVad
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.audio.thorough_vad import ThoroughVad
from speechfleet.worker.audio.windows import FRAME_SECONDS, Window
from speechfleet.worker.models.base import Output
from speechfleet.worker.models.parakeet.checkpoint import Checkpoint
from speechfleet.worker.models.parakeet.engine import EmittedToken, mean_probability
from speechfleet.worker.models.parakeet.readings import Reading
from speechfleet.worker.models.parakeet.second_pass import PreparedWindow, SecondPass
from speechfleet.worker.models.parakeet.vocabulary import Vocabulary
from speechfleet.worker.models.parakeet.words import to_segments
from speechfleet.worker.models.pieces import Piece, RunModel
from speechfleet.worker.models.recognition.audio_part import AudioPart, AudioProcessor
from speechfleet.worker.models.recognition.items import AudioItem, ItemTranscript, audio_items, output
from speechfleet.worker.models.recognition.transcripts import transcript
from speechfleet.worker.models.recognition.window_warnings import (
    overflow_error,
    unread_speech_warning,
    window_warning,
    wrong_language_warning,
)

#: A window gets an `unreliable_text` warning if it has at least this many tokens and their mean probability is below
#: this. The cause is unclear speech, or a language that the model doesn't know.
_MIN_JUDGED_TOKENS, _MIN_MEAN_PROBABILITY = 12, 0.75
#: Below this mean probability, the text is taken for nonsense. Very noisy speech in a known language stays above it.
_NONSENSE_PROBABILITY = 0.68
#: A job with no `language` fails if this many seconds of its speech, and this share of it, gave nonsense or nothing.
_MIN_UNRECOGNISED_SECONDS, _MIN_UNRECOGNISED_SHARE = 2.5, 0.7
#: A gap between words gets an `unread_speech` warning if the Silero VAD finds this much speech in it. A window with no
#: words at all gets one for any speech.
_MIN_UNREAD_SECONDS = 1
_MIN_SPEECH_SECONDS = 0.2
#: In a window shorter than this, the model may mistake the language and write English in Cyrillic. So if the job names
#: its language, other alphabets are banned there. If not, the window is also read in Latin letters, unless the first
#: reading has this mean probability.
_SHORT_SECONDS = 5
_SURE_PROBABILITY = 0.95


@dataclass(frozen=True)
class ParakeetItem:
    """An item, with what `complete` needs to run a second pass over its window."""

    audio_item: AudioItem
    prepared: PreparedWindow | None
    reading: Reading | None
    request: TranscribeRequest
    run_model: RunModel


class ParakeetProcessor(AudioProcessor[ParakeetItem, ItemTranscript]):
    value_type = ItemTranscript

    def __init__(
        self, settings: ParakeetSettings, folder: Path, fleet: Mapping[str, UnitInfo], cut_seconds: float
    ) -> None:
        """Audio that is too long for one window is cut into windows of up to `cut_seconds`."""
        self._settings = settings
        self._cut_seconds = cut_seconds
        self._fleet = fleet
        checkpoint = Checkpoint(folder)
        self._frame_seconds = checkpoint.frame_seconds
        self.vocabulary = Vocabulary(checkpoint)
        self.second_pass = SecondPass(self.vocabulary.texts, self._frame_seconds, self._has_speech)
        languages = settings.languages or self.vocabulary.languages()
        self._info = describe_kind(settings.kind).model_copy(
            update=settings.abilities() | {"languages": languages}
        )
        self.vad = LoudnessVad()
        self._speech_vad = ThoroughVad()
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
        longest = self._settings.window_seconds
        seconds = longest if len(part.decoded.samples) <= longest * RATE else self._cut_seconds
        for audio_item in audio_items(part, done, self.vad, seconds, warnings):
            window = audio_item.window
            if not window:
                yield ParakeetItem(audio_item, None, None, request, part.run_model), None
                continue
            language = request.language if window.seconds < _SHORT_SECONDS else None
            prepared = PreparedWindow.of(window.samples, keywords, language)
            reading = prepared.first_reading()
            yield ParakeetItem(audio_item, prepared, reading, request, part.run_model), reading.piece()

    def complete(self, item: ParakeetItem, answer: Any) -> Output[ItemTranscript]:
        window = item.audio_item.window
        prepared = item.prepared
        if not (window and prepared and item.reading):
            return output(item.audio_item)
        tokens = item.reading.tokens(answer, self._frame_seconds)
        if math.isnan(mean_probability(tokens)):
            raise overflow_error(window)
        is_doubtful = (
            0 < len(tokens) < _MIN_JUDGED_TOKENS and mean_probability(tokens) < _MIN_MEAN_PROBABILITY
        )
        if is_doubtful and not self._has_speech(window.samples):
            tokens = []  # Music or noise may give a word or two.
        tokens = self.second_pass.fill_gaps(prepared, tokens, item.run_model)
        if window.seconds < _SHORT_SECONDS and not item.request.language:
            tokens = self._in_likelier_alphabet(tokens, item.reading, item.run_model)
        # Word times let two channels' segments be cut at their pauses, and so be put in order.
        keeps_words = item.request.needs_words or item.audio_item.channel is not None
        segments = to_segments(
            tokens,
            self.vocabulary.decode([token.id for token in tokens]),
            window,
            self._frame_seconds,
            prepared.is_loud,
            with_words=keeps_words or item.request.scores,
        )
        for segment in segments:
            if item.request.scores:
                confidences = [max(word.confidence or 0, 1e-3) for word in segment.words or ()]
                segment.avg_logprob = round(float(np.log(confidences).mean()), 4)
            if not keeps_words:
                segment.words = []
        warnings, unrecognised_seconds = self._judge(window, prepared, tokens, has_words=bool(segments))
        return output(
            item.audio_item, [(segment, None) for segment in segments], warnings, unrecognised_seconds
        )

    def finalize(
        self, request: TranscribeRequest, part: AudioPart, values: Sequence[ItemTranscript]
    ) -> Transcript:
        result = transcript(self._settings.model, values, request.language, translated=False)
        detector = self._namer.result()
        if not request.language:
            self._check_recognised(request, values)
            result.language = detector(result.text)
        elif other := detector.contradicts(result.text, request.language):
            result.warnings.append(wrong_language_warning(request.language, other))
        return result

    def _in_likelier_alphabet(
        self, tokens: list[EmittedToken], reading: Reading, run_model: RunModel
    ) -> list[EmittedToken]:
        is_foreign = self.vocabulary.foreign_to("en")
        if is_foreign is None or mean_probability(tokens) >= _SURE_PROBABILITY:
            return tokens
        if not any(is_foreign[token.id] for token in tokens):
            return tokens
        (answer,) = run_model([reading.in_language("en").piece()])
        return max(tokens, reading.tokens(answer, self._frame_seconds), key=mean_probability)

    def _speech_seconds(self, samples: Samples) -> float:
        return np.count_nonzero(self._speech_vad.probabilities(samples) > 0.5) * FRAME_SECONDS

    def _has_speech(self, samples: Samples) -> bool:
        return self._speech_seconds(samples) >= _MIN_SPEECH_SECONDS

    def _judge(
        self, window: Window, prepared: PreparedWindow, tokens: Sequence[EmittedToken], *, has_words: bool
    ) -> tuple[list[JobWarning], float]:
        """The window's warnings, and the seconds of its speech that gave nonsense or nothing."""
        warnings = []
        unrecognised_seconds = 0.0
        for gap in self.second_pass.gaps(prepared, tokens):
            first, last = (
                round(frame * self._frame_seconds / FRAME_SECONDS) for frame in (gap.first, gap.last)
            )
            unread = window.frames(first, last)
            seconds = self._speech_seconds(unread.samples)
            if seconds >= (_MIN_UNREAD_SECONDS if has_words else _MIN_SPEECH_SECONDS):
                warnings.append(unread_speech_warning(unread))
                unrecognised_seconds += seconds
        probability = mean_probability(tokens)
        if len(tokens) >= _MIN_JUDGED_TOKENS and probability < _MIN_MEAN_PROBABILITY:
            message = (
                "The model was unsure of its words. The speech may be unclear, or in a language that it lacks"
            )
            warnings.append(window_warning(window, "unreliable_text", message))
            if probability < _NONSENSE_PROBABILITY:
                unrecognised_seconds = self._speech_seconds(window.samples)
        return warnings, unrecognised_seconds

    def _check_recognised(self, request: TranscribeRequest, values: Sequence[ItemTranscript]) -> None:
        """Fail a job whose speech the model made no sense of. It has no way to tell which language that is."""
        unrecognised = recognised = 0.0
        for value in values:
            written = sum(segment.end - segment.start for segment, _ in value.said)
            unrecognised += value.unrecognised_seconds
            recognised += max(0, written - value.unrecognised_seconds)
        if unrecognised < max(
            _MIN_UNRECOGNISED_SECONDS, _MIN_UNRECOGNISED_SHARE * (unrecognised + recognised)
        ):
            return
        broader = self._info.unit_with_more_languages(request, self._fleet)
        advice = f"Use the unit {broader}" if broader else "Use a Whisper unit"
        raise FleetError(
            "unsupported_language",
            f"{self._settings.model} made no sense of the speech, which seems to be in a language that it lacks, "
            f"such as Chinese, Japanese or Korean. {advice}. If the speech is only unclear, give its language.",
        )
