"""Reading again the sound that the first pass gave no words for.

The model can leave out whole sentences, as when the language changes or after digital silence. It reads them alone.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import FRAME, RATE, Samples, loudness
from speechfleet.worker.models.parakeet.engine import Query, Token, read_tokens
from speechfleet.worker.models.parakeet.vocabulary import is_spoken
from speechfleet.worker.models.pieces import Piece, RunModel

#: The spectrogram's logarithm has a floor, so a window whose peak lies outside these is scaled to the middle one.
_QUIETEST, _USUAL, _LOUDEST = 0.02, 0.3, 4
_MIN_SAMPLES = RATE // 4
#: A loud frame has this share of the window's loud speech, and stands this far above its pauses.
_LOUD_SHARE, _ABOVE_PAUSES = 0.08, 2.5
#: A gap between words is read again if it has this much loud sound, and with this margin around that.
_UNREAD_SECONDS, _MARGIN_SECONDS = 0.8, 0.4
_MAX_PASSES = 3
#: Read alone, a cough or a laugh may give a doubtful word.
_MIN_PROBABILITY = 0.8


@dataclass(frozen=True)
class Sound:
    """A window as the model takes it, and where it is loud."""

    query: Query
    #: For each 32 ms.
    is_loud: NDArray[np.bool_]

    @classmethod
    def of(cls, samples: Samples, keywords: tuple[str, ...] = (), language: str | None = None) -> Self:
        peak = max(samples.max(), -samples.min())
        if peak and not _QUIETEST <= peak <= _LOUDEST:
            samples = samples * np.float32(_USUAL / max(peak, 1e-20))
        if len(samples) < _MIN_SAMPLES:
            samples = np.pad(samples, (0, _MIN_SAMPLES - len(samples)))
        ranked = np.sort(levels := loudness(samples))
        pauses, speech = ranked[len(ranked) // 10], ranked[len(ranked) * 9 // 10]
        is_loud = levels > max(_LOUD_SHARE * speech, _ABOVE_PAUSES * pauses)
        return cls(Query(samples, keywords, language), is_loud)

    def piece(self) -> Piece:
        return Piece(self.query, math.ceil(len(self.query.samples) / RATE))


@dataclass(frozen=True)
class Gap:
    """Loud sound with no words. It lies between these two of the encoder's frames, and before the token `at`."""

    first: int
    last: int
    at: int


class SecondPass:
    def __init__(self, texts: Sequence[str], frame_seconds: float) -> None:
        """`texts` has each token's text."""
        self._texts, self._frame_seconds = texts, frame_seconds

    def fill_gaps(
        self, sounds: Sequence[Sound], found: list[list[Token]], run_model: RunModel, passes: int = 1
    ) -> list[list[Token]]:
        """Add to the tokens that `passes` have `found` for each sound."""
        # A window with no words at all has been read alone already.
        gaps = [
            (row, gap) for row, tokens in enumerate(found) if tokens for gap in self.gaps(sounds[row], tokens)
        ]
        if gaps and passes < _MAX_PASSES:
            inner = [self._inside(sounds[row], gap) for row, gap in gaps]
            answers = run_model([sound.piece() for sound in inner])
            again = self.fill_gaps(inner, list(map(read_tokens, answers)), run_model, passes + 1)
            for (row, gap), tokens in reversed(list(zip(gaps, again, strict=True))):
                if tokens and sum(token.probability for token in tokens) >= _MIN_PROBABILITY * len(tokens):
                    found[row][gap.at : gap.at] = [
                        each._replace(frame=each.frame + gap.first) for each in tokens
                    ]
        return found

    def gaps(self, sound: Sound, tokens: Sequence[Token]) -> Iterator[Gap]:
        texts, scale = self._texts, self._frame_seconds * RATE / FRAME
        # Punctuation is written anywhere in the pause after its word.
        spoken = [(at, each) for at, each in enumerate(tokens) if is_spoken(texts[each.id])]
        starts = [0, *(token.frame + max(1, token.duration) for _, token in spoken)]
        ends = [*((at, token.frame) for at, token in spoken), (len(tokens), int(len(sound.is_loud) / scale))]
        margin = round(_MARGIN_SECONDS / self._frame_seconds)
        for start, (at, end) in zip(starts, ends, strict=True):
            if (end - start) * self._frame_seconds >= _UNREAD_SECONDS:
                loud = (
                    np.flatnonzero(sound.is_loud[round(start * scale) : round(end * scale)]) / scale + start
                )
                if len(loud) * FRAME / RATE >= _UNREAD_SECONDS:
                    # A number's space, or an opening mark, is a token of its own that belongs to the next word.
                    marks = itertools.takewhile(
                        lambda each: not is_spoken(texts[tokens[each].id]), range(at)[::-1]
                    )
                    at = min([at, *(each for each in marks if texts[tokens[each].id].startswith(" "))])
                    yield Gap(max(start, int(loud[0]) - margin), min(end, int(loud[-1]) + margin), at)

    def _inside(self, sound: Sound, gap: Gap) -> Sound:
        first, last = (round(frame * self._frame_seconds * RATE) for frame in (gap.first, gap.last))
        samples, keywords, language = sound.query
        return Sound.of(samples[first:last], keywords, language)
