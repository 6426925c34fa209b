"""A mel spectrogram of 25 ms frames, 10 ms apart."""

import numpy as np

from speechfleet.worker.audio.samples import RATE, Samples

FFT, HOP = 400, 160
TAPER = np.hanning(FFT + 1)[:-1].astype(np.float32)


class MelPower:
    def __init__(self, bands: int) -> None:
        self._filters = [
            (slice(used[0], used[-1] + 1), weights[used[0] : used[-1] + 1])
            for weights in mel_filters(bands, FFT)
            if len(used := np.flatnonzero(weights))
        ]

    def __call__(self, samples: Samples, count: int) -> Samples:
        """Bands by the first `count` frames."""
        padded = np.pad(np.pad(samples, (0, 2 * FFT)), (FFT // 2, 0), mode="reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, FFT)[::HOP][:count]
        spectrum = np.fft.rfft(frames * TAPER)
        power = spectrum.real**2 + spectrum.imag**2
        mel = np.zeros((len(self._filters), count), np.float32)
        # Band by band, since a matrix product would wake BLAS's threads, which then spin beside the model's.
        for band, (bins, weights) in enumerate(self._filters):
            mel[band] = np.einsum("tf,f->t", power[:, bins], weights)
        return mel


def mel_filters(bands: int, fft: int) -> Samples:
    """Triangles of equal area on Slaney's scale: linear up to 1 kHz, which is 15 mel, and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    hertz = np.fft.rfftfreq(fft, 1 / RATE)
    triangles = [np.interp(hertz, edges[band : band + 3], [0, 1, 0]) for band in range(bands)]
    filters: Samples = (np.array(triangles) * 2 / (edges[2:] - edges[:-2])[:, None]).astype(np.float32)
    return filters
