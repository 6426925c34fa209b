"""Finding whispered speech, which the voice model may miss since it has no pitch.

Unpitched sound that rises and falls is given a pitch, and the model hears it again. Whispering then sounds like speech,
and noise doesn't.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from speechfleet.worker.audio.samples import FRAME, RATE, Samples, loudness
from speechfleet.worker.audio.vad import VoiceActivity

#: A frame stands out if it is this far above its block's pauses, and has this share of its loudest sound.
_RISE, _MIN_SHARE = 2.5, 0.03
#: A block is heard again if so many frames stand out, further than the reach from any speech, and most have no pitch.
_MIN_FRAMES, _REACH = 10, 8
_PITCHED, _MAX_PITCHED = 0.6, 0.25
#: A stretch counts if the model is then this sure of it for `_MIN_FRAMES`.
_SURE = 0.9
#: The pitch's period, and how far and how often its pulses drift, as a voice's do.
_PERIOD, _DRIFT, _DRIFT_HERTZ = 128, 200, 1.3
#: The cepstrum's coefficients below this are the shape of the mouth.
_ENVELOPE = 24
_TAPER = np.hanning(FRAME).astype(np.float32)


class WhisperingActivity:
    """The voice model's activity, with whispering added."""

    def __init__(self) -> None:
        self._voice = VoiceActivity()

    def probabilities(self, samples: Samples) -> Samples:
        return np.concatenate([np.zeros(0, np.float32), *(found for _, found in self.scan([samples]))])

    def scan(self, runs: Iterable[Samples]) -> Iterator[tuple[Samples, Samples]]:
        for block, probabilities in self._voice.scan(runs):
            if _may_be_whispered(block, probabilities):
                again = self._voice.probabilities(_with_pitch(block))
                edges = np.flatnonzero(np.diff(again > 0.5, prepend=False, append=False))
                for first, last in edges.reshape(-1, 2).tolist():
                    if np.count_nonzero(again[first:last] > _SURE) >= _MIN_FRAMES:
                        probabilities[first:last] = np.maximum(probabilities, again)[first:last]
            yield block, probabilities


def _may_be_whispered(block: Samples, probabilities: Samples) -> bool:
    if len(block) <= 2 * _REACH * FRAME + FRAME:
        return False
    is_near_speech = np.convolve(probabilities > 0.5, np.ones(2 * _REACH + 1), "same") > 0
    if np.count_nonzero(~is_near_speech) < _MIN_FRAMES:
        return False
    # Differences, so that rumble and hum count for little.
    levels = loudness(slopes := np.diff(block, prepend=block[0]))
    stands_out = levels > max(_RISE * np.percentile(levels, 10), _MIN_SHARE * levels.max())
    unexplained = np.flatnonzero(stands_out & ~is_near_speech[: len(levels)])
    if len(unexplained) < _MIN_FRAMES:
        return False
    frames = slopes[: len(levels) * FRAME].reshape(-1, FRAME)[unexplained]
    correlation = np.fft.irfft(np.abs(np.fft.rfft(frames, 2 * FRAME)) ** 2)
    is_pitched = correlation[:, RATE // 400 : RATE // 60].max(axis=1) > _PITCHED * correlation[:, 0]
    return bool(is_pitched.mean() <= _MAX_PITCHED)


def _with_pitch(samples: Samples) -> Samples:
    """A pulse for each period, shaped as the sound's spectrum is at that moment."""
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, FRAME // 2), FRAME)[::_PERIOD]
    cepstrum = np.fft.irfft(np.log(np.abs(np.fft.rfft(frames * _TAPER)) + 1e-7))
    cepstrum[:, _ENVELOPE:] = 0
    cepstrum[:, 1:] *= 2  # For the least phase, which puts each pulse's energy at its start.
    pulses = np.fft.irfft(np.exp(np.fft.rfft(cepstrum)))
    starts = np.arange(len(pulses)) * _PERIOD
    starts += (_DRIFT * (1 + np.sin(2 * np.pi * _DRIFT_HERTZ * starts / RATE))).astype(int)
    voiced = np.bincount((starts[:, None] + np.arange(FRAME)).ravel(), pulses.ravel())
    return voiced[: len(samples)].astype(np.float32)
