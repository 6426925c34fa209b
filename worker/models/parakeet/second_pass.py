"""Transcribing again the loud audio that the first pass gave no words for.

The model can skip whole sentences, as after a change of language or digital silence. It gets them right when it is
given them alone, on faint noise.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import FRAME, RATE, Samples, loudness
from speechfleet.worker.models.parakeet.engine import EmittedToken, ParakeetInput, mean_probability
from speechfleet.worker.models.parakeet.readings import Reading
from speechfleet.worker.models.parakeet.vocabulary import is_spoken
from speechfleet.worker.models.pieces import RunModel

#: A window whose peak lies outside this range is scaled to `_TARGET_PEAK`. The log-mel spectrogram has a fixed floor,
#: so the model's input depends on the audio's level.
_MIN_PEAK, _MAX_PEAK = 0.02, 4
_TARGET_PEAK = 0.3
_MIN_SAMPLES = RATE // 4
#: A frame is loud if it exceeds both this fraction of the window's speech level and this multiple of its noise level.
_LOUD_SPEECH_FRACTION, _LOUD_NOISE_RATIO = 0.08, 2.5
#: A gap between words gets another pass if it has this much loud audio.
_MIN_GAP_SECONDS = 0.8
#: The pass over a gap includes this much audio on each side of the gap's loud frames.
_MARGIN_SECONDS = 0.4
#: The level of the noise under a short window's first pass, and under each further pass, as a fraction of the audio's.
_FIRST_NOISE_FRACTION = 0.02
_FURTHER_NOISE_FRACTIONS = (0.04, 0.12)
#: A window is put on noise for its first pass if it is shorter than this, and is loud or digitally silent at an edge.
_MAX_FRAGMENT_SECONDS = 5
_EDGE_FRAMES = 2
_SILENT_FRACTION = 1e-3
#: Tokens from another pass over a gap are kept only if their mean probability reaches this, since a cough or a laugh
#: that is transcribed alone may give a doubtful word. Where the VAD finds speech, the second figure is enough.
_MIN_PROBABILITY, _MIN_SPEECH_PROBABILITY = 0.8, 0.5


@dataclass(frozen=True)
class PreparedWindow:
    """A window's input for the model, and which of its frames are loud."""

    model_input: ParakeetInput
    #: Whether each 32 ms frame is loud.
    is_loud: NDArray[np.bool_]
    #: Whether the window is short, and seems to be cut from longer speech or padded with silence.
    is_fragment: bool

    @classmethod
    def of(cls, samples: Samples, keywords: tuple[str, ...] = (), language: str | None = None) -> Self:
        peak = max(samples.max(), -samples.min())
        if peak and not _MIN_PEAK <= peak <= _MAX_PEAK:
            samples = samples * np.float32(_TARGET_PEAK / max(peak, 1e-20))
        if len(samples) < _MIN_SAMPLES:
            samples = np.pad(samples, (0, _MIN_SAMPLES - len(samples)))
        levels = loudness(samples)
        ranked = np.sort(levels)
        noise, speech = ranked[len(ranked) // 10], ranked[len(ranked) * 9 // 10]
        is_loud = levels > max(_LOUD_SPEECH_FRACTION * speech, _LOUD_NOISE_RATIO * noise)
        edges = np.r_[:_EDGE_FRAMES, -_EDGE_FRAMES:0]
        has_odd_edge = is_loud[edges].any() or levels[edges].min() < _SILENT_FRACTION * speech
        is_fragment = bool(has_odd_edge) and len(samples) < _MAX_FRAGMENT_SECONDS * RATE
        return cls(ParakeetInput(samples, keywords, language), is_loud, is_fragment)

    def first_reading(self) -> Reading:
        reading = Reading(self.model_input)
        return reading.on_room_tone(_FIRST_NOISE_FRACTION) if self.is_fragment else reading


@dataclass(frozen=True)
class Gap:
    """Loud audio with no words, between the encoder frames `first` and `last`.

    Tokens that another pass finds in it are inserted into the window's tokens at index `insert_at`.
    """

    first: int
    last: int
    insert_at: int


class SecondPass:
    def __init__(
        self, texts: Sequence[str], frame_seconds: float, has_speech: Callable[[Samples], bool]
    ) -> None:
        """`texts` has the text of each token in the vocabulary, by id."""
        self._texts = texts
        self._frame_seconds = frame_seconds
        self._has_speech = has_speech

    def fill_gaps(
        self, window: PreparedWindow, tokens: list[EmittedToken], run_model: RunModel
    ) -> list[EmittedToken]:
        """Transcribe the window's gaps, and insert their tokens. Noise gets one pass at most, and speech gets more."""
        for number, noise_fraction in enumerate(_FURTHER_NOISE_FRACTIONS):
            passes = []
            for gap in self.gaps(window, tokens):
                reading = self._reading_of(window, gap)
                has_speech = self._has_speech(reading.model_input.samples)
                if has_speech or (number == 0 and self._has_words(tokens)):
                    passes.append((gap, reading.on_room_tone(noise_fraction), has_speech))
            if not passes:
                break
            answers = run_model([reading.piece() for _, reading, _ in passes])
            # The last gap goes first, so that an insertion doesn't move the indices of the others.
            for (gap, reading, has_speech), answer in reversed(list(zip(passes, answers, strict=True))):
                found = reading.tokens(answer, self._frame_seconds)
                min_probability = _MIN_SPEECH_PROBABILITY if has_speech else _MIN_PROBABILITY
                if self._has_words(found) and mean_probability(found) >= min_probability:
                    within = [
                        each._replace(frame=min(max(each.frame, gap.first), gap.last)) for each in found
                    ]
                    tokens[gap.insert_at : gap.insert_at] = within
        return tokens

    def gaps(self, window: PreparedWindow, tokens: Sequence[EmittedToken]) -> Iterator[Gap]:
        """The stretches that may have speech with no words. With no words at all, that is the whole window."""
        if not self._has_words(tokens):
            yield Gap(0, math.ceil(len(window.model_input.samples) / RATE / self._frame_seconds), len(tokens))
            return
        # The number of 32 ms loudness frames in one encoder frame.
        scale = self._frame_seconds * RATE / FRAME
        # Punctuation doesn't end a gap, since it is emitted anywhere in the pause after its word.
        spoken = [(at, token) for at, token in enumerate(tokens) if is_spoken(self._texts[token.id])]
        starts = [0, *(token.frame + max(1, token.duration) for _, token in spoken)]
        ends = [(at, token.frame) for at, token in spoken]
        ends.append((len(tokens), int(len(window.is_loud) / scale)))
        margin = round(_MARGIN_SECONDS / self._frame_seconds)
        for start, (at, end) in zip(starts, ends, strict=True):
            if (end - start) * self._frame_seconds < _MIN_GAP_SECONDS:
                continue
            loud = np.flatnonzero(window.is_loud[round(start * scale) : round(end * scale)]) / scale + start
            if len(loud) * FRAME / RATE >= _MIN_GAP_SECONDS:
                first, last = max(start, int(loud[0]) - margin), min(end, int(loud[-1]) + margin)
                yield Gap(first, last, self._word_start(tokens, at))

    def _word_start(self, tokens: Sequence[EmittedToken], at: int) -> int:
        """The index at which the word of token `at` begins. Its space or opening quote may be a separate token."""
        start = at
        for index in reversed(range(at)):
            text = self._texts[tokens[index].id]
            if is_spoken(text):
                break
            if text.startswith(" "):
                start = index
        return start

    def _has_words(self, tokens: Sequence[EmittedToken]) -> bool:
        return any(is_spoken(self._texts[token.id]) for token in tokens)

    def _reading_of(self, window: PreparedWindow, gap: Gap) -> Reading:
        first, last = (round(frame * self._frame_seconds * RATE) for frame in (gap.first, gap.last))
        samples, keywords, language = window.model_input
        return Reading(PreparedWindow.of(samples[first:last], keywords, language).model_input, first / RATE)
