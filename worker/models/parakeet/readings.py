"""Having the model read a stretch of audio, in the form that it reads best.

Given speech that starts or stops abruptly, or that lies beside digital silence, the model often writes nothing. Such
audio is faded in and out, and laid on faint noise, which makes it more like an utterance in a real room.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from speechfleet.worker.audio.samples import RATE, Samples, room_tone
from speechfleet.worker.models.parakeet.engine import EmittedToken, ParakeetInput, Tokens, read_tokens
from speechfleet.worker.models.pieces import Piece

_LEAD_SECONDS, _TAIL_SECONDS = 0.48, 0.32
#: A fade takes this long, or an eighth of audio that is very short.
_FADE_SECONDS = 0.15
#: Samples below this fraction of the peak are digital silence.
_SILENT_FRACTION = 1e-3


@dataclass(frozen=True)
class Reading:
    """A model's input, and where it lies in its window."""

    model_input: ParakeetInput
    #: The time in the window of the input's first sample. It is negative if noise was added before the window's start.
    offset_seconds: float = 0

    def on_room_tone(self, noise_fraction: float) -> Self:
        """The same audio on noise whose level is this fraction of the audio's."""
        samples = self.model_input.samples
        magnitudes = np.abs(samples)
        audible = np.flatnonzero(magnitudes >= _SILENT_FRACTION * magnitudes.max())
        sound = _faded(samples[audible[0] : audible[-1] + 1])
        lead, tail = round(_LEAD_SECONDS * RATE), round(_TAIL_SECONDS * RATE)
        mixed = room_tone(lead + len(sound) + tail, noise_fraction * float(sound.std()))
        mixed[lead : lead + len(sound)] += sound
        offset = self.offset_seconds + int(audible[0] - lead) / RATE
        return type(self)(self.model_input._replace(samples=mixed), offset)

    def in_language(self, language: str) -> Self:
        return type(self)(self.model_input._replace(language=language), self.offset_seconds)

    def piece(self) -> Piece:
        return Piece(self.model_input, math.ceil(len(self.model_input.samples) / RATE))

    def tokens(self, answer: Tokens, frame_seconds: float) -> list[EmittedToken]:
        """The model's answer, with frames that count from the window's start."""
        tokens = read_tokens(answer)
        if shift := round(self.offset_seconds / frame_seconds):
            return [token._replace(frame=max(0, token.frame + shift)) for token in tokens]
        return tokens


def _faded(samples: Samples) -> Samples:
    count = min(round(_FADE_SECONDS * RATE), len(samples) // 8)
    ramp = np.linspace(0, 1, count, dtype=np.float32)
    faded = samples.copy()
    faded[:count] *= ramp
    faded[len(faded) - count :] *= ramp[::-1]
    return faded
