"""Any number of channels to one without losing the speech, or to those that differ."""

from collections.abc import Iterator, Sequence

import numpy as np

from speechfleet.worker.audio.samples import RATE, Samples, loudness

_BESIDE_CENTRE = 0.3
_CLEAR_CORRELATION, _COPY_CORRELATION = 0.3, 0.98
#: How far a channel's loudest moments stand above its quiet ones.
_STEADY, _LIVELY = 1.6, 4.0


class Mixdown:
    """A weighted mean, in which a channel wired the wrong way round is turned back so that it can't cancel."""

    def __init__(self, channels: Sequence[str]) -> None:
        surround = len(channels) > 3 and "FC" in channels
        weights = [_BESIDE_CENTRE if surround and name != "FC" else 1.0 for name in channels]
        self._weights = np.array(weights, np.float32) / np.float32(sum(weights))
        self._signs = np.ones(len(channels), np.float32)

    def __call__(self, frames: Samples) -> Samples:
        """Mix `frames`, which has a column for each channel."""
        if frames.shape[1] == 1:
            return frames[:, 0]
        centred = frames - frames.mean(axis=0, dtype=np.float64)
        energy = np.einsum("nc,nc->c", centred, centred)
        loudest = int(energy.argmax())
        shared = np.einsum("nc,n->c", centred, centred[:, loudest])
        clear = np.abs(shared) > _CLEAR_CORRELATION * np.sqrt(energy * energy[loudest])
        self._signs[clear] = np.sign(shared[clear]) * self._signs[loudest]
        mixed: Samples = np.einsum("nc,c->n", frames, self._weights * self._signs * _worth_hearing(frames))
        return mixed


def distinct_channels(frames: Samples) -> Iterator[tuple[int, Samples]]:
    """Each with its number, but for one that is a copy of a louder one, as when mono is saved as stereo."""
    shared = np.einsum("nc,nd->cd", frames, frames, dtype=np.float64)
    sizes = np.sqrt(np.diag(shared))
    is_copy = np.abs(shared) > _COPY_CORRELATION * np.outer(sizes, sizes)
    for at, copies in enumerate(is_copy):
        if not copies.any() or at == np.argmax(copies & (2 * sizes >= sizes[copies].max())):
            yield at, np.ascontiguousarray(frames[:, at])


def _worth_hearing(frames: Samples) -> Samples:
    """Zero for a channel of steady hiss or hum, if another rises and falls as speech does."""
    if len(frames) < RATE:
        return np.ones(frames.shape[1], np.float32)
    floors, peaks = np.array([np.percentile(loudness(channel), [10, 99]) for channel in frames.T]).T
    drowning = (peaks < _STEADY * floors) & (peaks > _LIVELY * floors).any()
    return np.array(~drowning, np.float32)
