"""What a kind that speaks is given to say, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from speechfleet.contract.requests import SpeakRequest
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.text.parts import TextPart, Voice
from speechfleet.worker.text.reading import Alphabet, Phonemes
from speechfleet.worker.text.word_times import Placed

#: Sound below this share of the peak is taken for silence.
_QUIET = 0.02


@dataclass(frozen=True)
class Sound:
    samples: Samples
    #: The sample at which each symbol starts, and then the last one's end. None where the model doesn't say.
    edges: Sequence[float] | None = None
    #: Whether the model reached the symbols' end.
    is_whole: bool = True

    def loud_span(self) -> tuple[int, int]:
        """From the first sample that isn't silence to the last."""
        is_loud = (size := np.abs(self.samples)) >= _QUIET * size.max(initial=0)
        return (int(is_loud.argmax()), len(size) - int(is_loud[::-1].argmax())) if len(size) else (0, 0)


@dataclass(frozen=True)
class VoiceModel:
    """What a processor knows of a model with one voice."""

    alphabet: Alphabet
    sample_rate: int
    #: How a `Line` names the voice to the model.
    voice: Any


class Line(NamedTuple):
    """An utterance for the model."""

    voice: Any
    chunks: list[Sequence[str]]


@dataclass(frozen=True)
class Utterance:
    """The text from `start` up to `end`. It may have nothing to say."""

    request: SpeakRequest
    part: TextPart
    voice: Voice
    voice_model: VoiceModel
    #: That of the job's own voice, which all its others are brought to.
    sample_rate: int
    start: int
    end: int
    phonemes: Phonemes
    #: The phonemes, in several runs if spelt-out numbers have made them too many for the model.
    chunks: list[Sequence[str]]
    #: Empty unless the job asks for words.
    words: list[Placed]
    #: The silence before it and after it, in seconds.
    pauses: tuple[float, float]
