"""Transcribing again the loud audio that the first pass gave no words for.

The model can skip whole sentences, as after a change of language or digital silence. It gets them right when it is
given them alone.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import FRAME, RATE, Samples, loudness
from speechfleet.worker.models.parakeet.engine import EmittedToken, ParakeetInput, read_tokens
from speechfleet.worker.models.parakeet.vocabulary import is_spoken
from speechfleet.worker.models.pieces import Piece, RunModel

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
_MAX_PASSES = 3
#: Tokens from another pass over a gap are kept only if their mean probability reaches this, since a cough or a laugh
#: that is transcribed alone may give a doubtful word.
_MIN_PROBABILITY = 0.8


@dataclass(frozen=True)
class PreparedWindow:
    """A window's input for the model, and which of its frames are loud."""

    model_input: ParakeetInput
    #: Whether each 32 ms frame is loud.
    is_loud: NDArray[np.bool_]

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
        return cls(ParakeetInput(samples, keywords, language), is_loud)

    def piece(self) -> Piece:
        return Piece(self.model_input, math.ceil(len(self.model_input.samples) / RATE))


@dataclass(frozen=True)
class Gap:
    """Loud audio with no words, between the encoder frames `first` and `last`.

    Tokens that another pass finds in it are inserted into the window's tokens at index `insert_at`.
    """

    first: int
    last: int
    insert_at: int


class SecondPass:
    def __init__(self, texts: Sequence[str], frame_seconds: float) -> None:
        """`texts` has the text of each token in the vocabulary, by id."""
        self._texts = texts
        self._frame_seconds = frame_seconds

    def fill_gaps(
        self,
        windows: Sequence[PreparedWindow],
        found: list[list[EmittedToken]],
        run_model: RunModel,
        passes: int = 1,
    ) -> list[list[EmittedToken]]:
        """Transcribe each window's gaps, and insert their tokens into `found`. `passes` counts the passes so far."""
        if passes >= _MAX_PASSES:
            return found
        gaps: list[tuple[int, Gap]] = []
        for row, tokens in enumerate(found):
            # Skip a window with no tokens: its gap is the whole window, so another pass would find nothing again.
            if tokens:
                gaps += [(row, gap) for gap in self.gaps(windows[row], tokens)]
        if not gaps:
            return found
        inner = [self._gap_window(windows[row], gap) for row, gap in gaps]
        answers = run_model([window.piece() for window in inner])
        again = self.fill_gaps(inner, list(map(read_tokens, answers)), run_model, passes + 1)
        # The last gap goes first, so that an insertion doesn't move the indices of the others.
        for (row, gap), tokens in reversed(list(zip(gaps, again, strict=True))):
            if tokens and sum(token.probability for token in tokens) >= _MIN_PROBABILITY * len(tokens):
                shifted = [token._replace(frame=token.frame + gap.first) for token in tokens]
                found[row][gap.insert_at : gap.insert_at] = shifted
        return found

    def gaps(self, window: PreparedWindow, tokens: Sequence[EmittedToken]) -> Iterator[Gap]:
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

    def _gap_window(self, window: PreparedWindow, gap: Gap) -> PreparedWindow:
        first, last = (round(frame * self._frame_seconds * RATE) for frame in (gap.first, gap.last))
        samples, keywords, language = window.model_input
        return PreparedWindow.of(samples[first:last], keywords, language)
