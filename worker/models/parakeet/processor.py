"""The `parakeet` kind's processor: from a part to windows, and from their tokens to a transcript."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from speechfleet.contract.kinds import ParakeetSettings, describe_kind
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import JobWarning, Transcript
from speechfleet.contract.units import UnitInfo
from speechfleet.worker.audio.loudness import LoudnessActivity
from speechfleet.worker.audio.vad import VoiceActivity
from speechfleet.worker.audio.windows import FRAME_SECONDS, Window
from speechfleet.worker.models.base import Output
from speechfleet.worker.models.parakeet.checkpoint import Checkpoint
from speechfleet.worker.models.parakeet.engine import Token, read_tokens
from speechfleet.worker.models.parakeet.second_pass import SecondPass, Sound
from speechfleet.worker.models.parakeet.vocabulary import Vocabulary
from speechfleet.worker.models.parakeet.words import to_segments
from speechfleet.worker.models.pieces import Piece, RunModel
from speechfleet.worker.models.recognition.audio_part import AudioPart, AudioProcessor
from speechfleet.worker.models.recognition.recognizer import (
    UNREAD_SPEECH,
    Passage,
    Stretch,
    output,
    stretches,
    transcript,
    window_warning,
)
from speechfleet.worker.text.language import LanguageNamer

#: A window with this many tokens, which are less likely than this on average, is seldom in a language of the model's.
_JUDGED_TOKENS, _MIN_PROBABILITY = 20, 0.75
#: Loud sound with no words is warned of from this length on, if the voice model hears speech in a sample of it.
_UNREAD_SECONDS, _SAMPLE_FRAMES = 3, 24
#: In less sound, the model may mistake the language and write English in Cyrillic.
_SHORT_SECONDS = 5


@dataclass(frozen=True)
class Item:
    stretch: Stretch
    sound: Sound | None
    request: TranscribeRequest
    run_model: RunModel


class ParakeetProcessor(AudioProcessor[Item, Passage]):
    value_type = Passage

    def __init__(self, settings: ParakeetSettings, folder: Path, fleet: Mapping[str, UnitInfo]) -> None:
        self._settings, self._fleet = settings, fleet
        self._frame_seconds = (checkpoint := Checkpoint(folder)).frame_seconds
        self.vocabulary = Vocabulary(checkpoint)
        self.second_pass = SecondPass(self.vocabulary.texts, self._frame_seconds)
        languages = settings.languages or self.vocabulary.languages()
        self._info = describe_kind(settings.kind).model_copy(
            update=settings.abilities() | {"languages": languages}
        )
        self.voice, self._vad = LoudnessActivity(), VoiceActivity()
        # Loading the language identifier takes about a second, which can pass beside the engine's load.
        self._namer = (beside := ThreadPoolExecutor(1)).submit(LanguageNamer, languages)
        beside.shutdown(wait=False)

    def prepare(
        self, request: TranscribeRequest, part: AudioPart, done: Sequence[Passage]
    ) -> Iterator[tuple[Item, Piece | None]]:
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
        for stretch in stretches(part, done, self.voice, self._settings.window_seconds, warnings):
            sound = None
            if window := stretch.window:
                language = request.language if window.seconds < _SHORT_SECONDS else None
                sound = Sound.of(window.samples, keywords, language)
            yield Item(stretch, sound, request, part.run_model), sound.piece() if sound else None

    def complete(self, item: Item, answer: Any) -> Output[Passage]:
        if not ((window := item.stretch.window) and (sound := item.sound)):
            return output(item.stretch)
        (tokens,) = self.second_pass.fill_gaps([sound], [read_tokens(answer)], item.run_model)
        segments = to_segments(
            tokens,
            self.vocabulary.decode([token.id for token in tokens]),
            window,
            self._frame_seconds,
            sound.is_loud,
            with_words=item.request.needs_words or item.request.scores,
        )
        for segment in segments:
            if item.request.scores:
                confidences = [max(word.confidence or 0, 1e-3) for word in segment.words or ()]
                segment.avg_logprob = round(float(np.log(confidences).mean()), 4)
            if not item.request.needs_words:
                segment.words = []
        warnings = list(self._doubts(window, sound, tokens))
        return output(item.stretch, [(segment, None) for segment in segments], warnings)

    def finalize(self, request: TranscribeRequest, part: AudioPart, values: Sequence[Passage]) -> Transcript:
        result = transcript(self._settings.model, values, request.language, translated=False)
        result.language = request.language or self._namer.result()(result.text)
        return result

    def _doubts(self, window: Window, sound: Sound, tokens: Sequence[Token]) -> Iterator[JobWarning]:
        if (
            len(tokens) >= _JUDGED_TOKENS
            and np.mean([each.probability for each in tokens]) < _MIN_PROBABILITY
        ):
            message = (
                "The model was unsure of its words. The speech may be unclear, or in a language that it lacks"
            )
            yield window_warning(window, "unreliable_text", message)
        for gap in self.second_pass.gaps(sound, tokens):
            first, last = (
                round(each * self._frame_seconds / FRAME_SECONDS) for each in (gap.first, gap.last)
            )
            if (unread := window.frames(first, last)).seconds >= _UNREAD_SECONDS:
                start = int(np.convolve(sound.is_loud[first:last], np.ones(_SAMPLE_FRAMES), "valid").argmax())
                if (
                    self._vad.probabilities(unread.frames(start, start + _SAMPLE_FRAMES).samples) > 0.5
                ).mean() > 0.5:
                    yield window_warning(unread, "unread_speech", UNREAD_SPEECH)
