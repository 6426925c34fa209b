"""From windows to tokens: the first pass, and another over any sound that it gave no words for.

The model can leave out whole sentences, as when the language changes or after digital silence. It reads them alone.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import FRAME, RATE, Samples, loudness
from speechfleet.worker.units.parakeet.checkpoint import Checkpoint
from speechfleet.worker.units.parakeet.engine import Engine, Token
from speechfleet.worker.units.parakeet.keywords import KeywordSearch, Node, keyword_tree
from speechfleet.worker.units.parakeet.vocabulary import Vocabulary, is_spoken

#: The spectrogram's logarithm has a floor, so a window whose peak lies outside these is scaled to the middle one.
_QUIETEST, _USUAL, _LOUDEST = 0.02, 0.3, 4
_LEAST_SAMPLES = RATE // 4
#: A loud frame has this share of the window's loud speech, and stands this far above its pauses.
_LOUD_SHARE, _ABOVE_PAUSES = 0.08, 2.5
#: A gap between words is read again if it has this much loud sound, and with this margin around that.
_UNREAD_SECONDS, _MARGIN_SECONDS = 0.8, 0.4
_MOST_PASSES = 3
#: Read alone, a cough or a laugh may give a doubtful word.
_LEAST_PROBABILITY = 0.8


@dataclass(frozen=True)
class Sound:
    """A window as the engine takes it."""

    samples: Samples
    #: For each 32 ms.
    is_loud: NDArray[np.bool_]
    keywords: Node | None = None
    #: The tokens that it may not write.
    banned: NDArray[np.bool_] | None = None

    @classmethod
    def of(
        cls, samples: Samples, keywords: Node | None = None, banned: NDArray[np.bool_] | None = None
    ) -> Self:
        peak = max(samples.max(), -samples.min())
        if peak and not _QUIETEST <= peak <= _LOUDEST:
            samples = samples * np.float32(_USUAL / max(peak, 1e-20))
        if len(samples) < _LEAST_SAMPLES:
            samples = np.pad(samples, (0, _LEAST_SAMPLES - len(samples)))
        ranked = np.sort(levels := loudness(samples))
        pauses, speech = ranked[len(ranked) // 10], ranked[len(ranked) * 9 // 10]
        return cls(samples, levels > max(_LOUD_SHARE * speech, _ABOVE_PAUSES * pauses), keywords, banned)


@dataclass(frozen=True)
class Gap:
    """Loud sound with no words. It lies between these two of the encoder's frames, and before the token `at`."""

    first: int
    last: int
    at: int


class Recognizer:
    def __init__(self, engine: Engine, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
        self._engine, self._vocabulary = engine, vocabulary
        self._favour_keywords = KeywordSearch(engine, checkpoint.shape, vocabulary.texts)
        self._frame_seconds = checkpoint.frame_seconds

    def __call__(self, sounds: Sequence[Sound], passes: int = _MOST_PASSES) -> list[list[Token]]:
        found = self._one_pass(sounds)
        # A window with no words at all has been read alone already.
        gaps = [
            (row, gap) for row, tokens in enumerate(found) if tokens for gap in self.gaps(sounds[row], tokens)
        ]
        if gaps and passes > 1:
            again = self([self._inside(sounds[row], gap) for row, gap in gaps], passes - 1)
            for (row, gap), tokens in reversed(list(zip(gaps, again, strict=True))):
                if tokens and sum(token.probability for token in tokens) >= _LEAST_PROBABILITY * len(tokens):
                    found[row][gap.at : gap.at] = [
                        each._replace(frame=each.frame + gap.first) for each in tokens
                    ]
        return found

    def gaps(self, sound: Sound, tokens: Sequence[Token]) -> Iterator[Gap]:
        texts, scale = self._vocabulary.texts, self._frame_seconds * RATE / FRAME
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
        return Sound.of(sound.samples[first:last], sound.keywords, sound.banned)

    def _one_pass(self, sounds: Sequence[Sound]) -> list[list[Token]]:
        encoded = self._engine.encode([sound.samples for sound in sounds])
        trees = [sound.keywords for sound in sounds if sound.keywords]
        plain = list(itertools.compress(encoded, (not sound.keywords for sound in sounds)))
        greedy = iter(self._engine.search(plain) if plain else ())
        favoured = iter(
            self._favour_keywords(
                list(itertools.compress(encoded, (each.keywords for each in sounds))), trees
            )
        )
        found = [next(favoured if sound.keywords else greedy) for sound in sounds]
        # Few windows write a banned token, so only those go through the slower search that can forbid one.
        for row, sound in enumerate(sounds):
            if sound.banned is not None and any(sound.banned[token.id] for token in found[row]):
                tree = sound.keywords or keyword_tree([])
                (found[row],) = self._favour_keywords([encoded[row]], [tree], [sound.banned])
        return found
