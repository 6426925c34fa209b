"""A mel spectrogram of 25 ms frames, 10 ms apart."""

import numpy as np

from speechfleet.worker.audio.samples import RATE, Samples

#: A frame's length and the distance between two frames, in samples.
FFT, HOP = 400, 160
#: A periodic Hann window.
TAPER = np.hanning(FFT + 1)[:-1].astype(np.float32)


class MelPower:
    def __init__(self, bands: int) -> None:
        #: For each band, the FFT bins that it covers and their weights.
        self._filters = []
        for weights in mel_filters(bands, FFT):
            used = np.flatnonzero(weights)
            if len(used):
                bins = slice(used[0], used[-1] + 1)
                self._filters.append((bins, weights[bins]))

    def __call__(self, samples: Samples, count: int) -> Samples:
        """The power in the first `count` frames, as [bands, frames]."""
        padded = np.pad(np.pad(samples, (0, 2 * FFT)), (FFT // 2, 0), mode="reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, FFT)[::HOP][:count]
        spectrum = np.fft.rfft(frames * TAPER)
        power = spectrum.real**2 + spectrum.imag**2
        mel = np.zeros((len(self._filters), count), np.float32)
        # Bands are summed one at a time. A matrix product would wake BLAS's threads, which then
        # spin and take cores from the model.
        for band, (bins, weights) in enumerate(self._filters):
            mel[band] = np.einsum("tf,f->t", power[:, bins], weights)
        return mel


def mel_filters(bands: int, fft: int) -> Samples:
    """Triangular filters of equal area on Slaney's mel scale: linear up to 1 kHz (15 mel), logarithmic above."""
    log_spacing = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / log_spacing, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(log_spacing * (mels - 15)))
    hertz = np.fft.rfftfreq(fft, 1 / RATE)
    triangles = [np.interp(hertz, edges[band : band + 3], [0, 1, 0]) for band in range(bands)]
    filters: Samples = (np.array(triangles) * 2 / (edges[2:] - edges[:-2])[:, None]).astype(np.float32)
    return filters
