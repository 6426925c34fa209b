"""The data that passes between a text-to-speech kind's processor and its model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from speechfleet.contract.requests import SpeakRequest
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.synthesis.text_part import TextPart, Voice
from speechfleet.worker.text.reading import Alphabet, Phonemes
from speechfleet.worker.text.word_times import WordSymbols

#: A sample below this share of the audio's peak counts as silence.
_SILENCE_SHARE = 0.02


@dataclass(frozen=True)
class TtsAudio:
    """The audio that a model made for one chunk of an utterance."""

    samples: Samples
    #: The sample at which each symbol starts, followed by the last one's end. None if the model gives no durations.
    edges: Sequence[float] | None = None
    #: False if the model hit its length limit before it had spoken every symbol.
    is_complete: bool = True

    def loud_span(self) -> tuple[int, int]:
        """The range of samples without the leading and trailing silence."""
        if not len(self.samples):
            return 0, 0
        magnitudes = np.abs(self.samples)
        is_loud = magnitudes >= _SILENCE_SHARE * magnitudes.max()
        return int(is_loud.argmax()), len(is_loud) - int(is_loud[::-1].argmax())


@dataclass(frozen=True)
class VoiceModel:
    """What a processor needs to know to prepare utterances for one voice."""

    alphabet: Alphabet
    sample_rate: int
    #: What identifies the voice to the model: a Piper voice's name, a Kokoro blend, or a clone's audio prompt.
    voice: Any


class TtsInput(NamedTuple):
    """An utterance as the model gets it: a `VoiceModel.voice`, and chunks of symbols."""

    voice: Any
    chunks: list[Sequence[str]]


@dataclass(frozen=True)
class TtsUtterance:
    """The text from `start` up to `end`, usually a sentence, that is synthesised as one piece. It may be silent."""

    request: SpeakRequest
    part: TextPart
    voice: Voice
    voice_model: VoiceModel
    #: The sample rate of the job's main voice. Other voices are resampled to it.
    sample_rate: int
    start: int
    end: int
    phonemes: Phonemes
    #: The phonemes, split into several chunks if spelt-out numbers have made them too many for the model.
    chunks: list[Sequence[str]]
    #: Where each word lies among the phonemes. Empty unless the job asks for word times.
    words: list[WordSymbols]
    #: The seconds of silence before and after the utterance.
    pauses: tuple[float, float]
