"""Taking sustained notes out of audio, so that the VAD finds speech under music."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from speechfleet.worker.audio.samples import Samples

_FFT_SAMPLES = 1024
_HOP_SAMPLES = _FFT_SAMPLES // 2
_TAPER = np.sqrt(np.hanning(_FFT_SAMPLES + 1)[:-1]).astype(np.float32)
#: A note holds its frequencies for this many frames (0.3 s), and a voice doesn't.
_SUSTAINED_FRAMES = 9
_MIN_GAIN = 0.03


def without_sustained_notes(samples: Samples) -> Samples:
    """Subtract each frequency's running median from the spectrogram. The result suits the VAD, but not a recogniser."""
    frames = sliding_window_view(np.pad(samples, (_HOP_SAMPLES, _FFT_SAMPLES)), _FFT_SAMPLES)[::_HOP_SAMPLES]
    spectrum = np.fft.rfft(frames * _TAPER)
    magnitudes = np.abs(spectrum)
    reach = _SUSTAINED_FRAMES // 2
    nearby = sliding_window_view(
        np.pad(magnitudes, ((reach, reach), (0, 0)), "edge"), _SUSTAINED_FRAMES, axis=0
    )
    sustained = np.sort(nearby)[..., reach]
    gains = (1 - sustained / (magnitudes + 1e-12)).clip(_MIN_GAIN, 1)
    filtered = np.fft.irfft(spectrum * gains) * _TAPER
    joined = (filtered[:-1, _HOP_SAMPLES:] + filtered[1:, :_HOP_SAMPLES]).reshape(-1)
    return np.asarray(joined[: len(samples)], np.float32)
