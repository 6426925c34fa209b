"""Giving whispered speech a pitch, since Silero may miss speech that has none.

Whispering then passes for speech, and noise doesn't.
"""

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import FRAME, RATE, Samples, loudness

#: A frame stands out, and so may be a whisper, if it is `_MIN_RISE` times louder than its chunk's pauses and reaches
#: `_MIN_PEAK_FRACTION` of the chunk's peak level.
_MIN_RISE, _MIN_PEAK_FRACTION = 2.5, 0.03
#: A chunk may have whispering if this many frames stand out away from any detected speech, and few of them are pitched.
_MIN_FRAMES = 10
_MAX_PITCHED_FRACTION = 0.25
#: A frame is pitched if its normalised autocorrelation exceeds this at the period of some pitch from 60 to 400 Hz.
_PITCHED_CORRELATION = 0.6
_PITCH_PERIOD_SAMPLES = 128
#: The synthetic pitch pulses drift by this much and at this rate, as a real voice's do.
_DRIFT_SAMPLES, _DRIFT_HERTZ = 200, 1.3
#: The number of low cepstral coefficients that are kept as the spectral envelope.
_ENVELOPE_COEFFICIENTS = 24
_TAPER = np.hanning(FRAME).astype(np.float32)


def may_be_whispered(chunk: Samples, is_near_speech: NDArray[np.bool_]) -> bool:
    # Differencing is a high-pass filter, so that rumble and hum count for little.
    slopes = np.diff(chunk, prepend=chunk[0])
    levels = loudness(slopes)
    stands_out = levels > max(_MIN_RISE * np.percentile(levels, 10), _MIN_PEAK_FRACTION * levels.max())
    unexplained = np.flatnonzero(stands_out & ~is_near_speech[: len(levels)])
    if len(unexplained) < _MIN_FRAMES:
        return False
    frames = slopes[: len(levels) * FRAME].reshape(-1, FRAME)[unexplained]
    correlation = np.fft.irfft(np.abs(np.fft.rfft(frames, 2 * FRAME)) ** 2)
    is_pitched = (
        correlation[:, RATE // 400 : RATE // 60].max(axis=1) > _PITCHED_CORRELATION * correlation[:, 0]
    )
    return bool(is_pitched.mean() <= _MAX_PITCHED_FRACTION)


def with_pitch(samples: Samples) -> Samples:
    """Resynthesise audio with a pitch: one pulse for each period, shaped by the spectral envelope at that moment."""
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, FRAME // 2), FRAME)[
        ::_PITCH_PERIOD_SAMPLES
    ]
    cepstrum = np.fft.irfft(np.log(np.abs(np.fft.rfft(frames * _TAPER)) + 1e-7))
    cepstrum[:, _ENVELOPE_COEFFICIENTS:] = 0
    # Folding the cepstrum gives minimum phase, which puts each pulse's energy at its start.
    cepstrum[:, 1:] *= 2
    pulses = np.fft.irfft(np.exp(np.fft.rfft(cepstrum)))
    starts = np.arange(len(pulses)) * _PITCH_PERIOD_SAMPLES
    starts += (_DRIFT_SAMPLES * (1 + np.sin(2 * np.pi * _DRIFT_HERTZ * starts / RATE))).astype(int)
    voiced = np.bincount((starts[:, None] + np.arange(FRAME)).ravel(), pulses.ravel())
    return voiced[: len(samples)].astype(np.float32)
