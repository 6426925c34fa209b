"""Mixing channels down to one without losing speech, and finding the channels that differ."""

from collections.abc import Iterator, Sequence

import numpy as np

from speechfleet.worker.audio.samples import RATE, Samples, loudness

_BESIDE_CENTRE = 0.3
_CLEAR_CORRELATION, _COPY_CORRELATION = 0.1, 0.98
#: How far a channel's loudest moments stand above its quiet ones.
_STEADY, _LIVELY = 1.6, 4.0


class Mixdown:
    """A weighted mean, in which a channel wired the wrong way round is turned back so that it can't cancel."""

    def __init__(self, channels: Sequence[str], rate: int) -> None:
        #: The weights are chosen from about as many samples as the models hear.
        self._stride = max(1, round(rate / RATE))
        surround = len(channels) > 3 and "FC" in channels
        weights = [_BESIDE_CENTRE if surround and name != "FC" else 1.0 for name in channels]
        self._weights = np.array(weights, np.float32) / np.float32(sum(weights))

    def __call__(self, channels: Sequence[Samples]) -> Samples:
        if len(channels) == 1:
            return channels[0]
        centred = np.array([channel[:: self._stride] for channel in channels])
        centred -= centred.mean(axis=1, keepdims=True)
        energy = np.einsum("cn,cn->c", centred, centred).astype(np.float64)
        loudest = int(energy.argmax())
        shared = np.einsum("cn,n->c", centred, centred[loudest])
        clear = np.abs(shared) > _CLEAR_CORRELATION * np.sqrt(energy * energy[loudest])
        # The first of the related channels keeps its polarity, whichever is the loudest in this run.
        is_inverted = clear & (shared * shared[clear.argmax()].astype(np.float64) < 0)
        weights = np.where(is_inverted, -self._weights, self._weights) * _worth_hearing(centred)
        mixed: Samples = channels[0] * weights[0]
        for channel, weight in zip(channels[1:], weights[1:], strict=True):
            mixed += channel * weight
        return mixed


def distinct_channels(frames: Samples) -> Iterator[tuple[int, Samples]]:
    """Each channel with its number, without those that are copies of a louder one, as when mono is saved as stereo."""
    shared = np.einsum("nc,nd->cd", frames, frames, dtype=np.float64)
    sizes = np.sqrt(np.diag(shared))
    is_copy = np.abs(shared) > _COPY_CORRELATION * np.outer(sizes, sizes)
    for at, copies in enumerate(is_copy):
        if not copies.any() or at == np.argmax(copies & (2 * sizes >= sizes[copies].max())):
            yield at, np.ascontiguousarray(frames[:, at])


def _worth_hearing(channels: Samples) -> Samples:
    """Zero for a channel of steady hiss or hum, if another rises and falls as speech does."""
    if channels.shape[1] < RATE:
        return np.ones(len(channels), np.float32)
    levels = np.sort([loudness(channel) for channel in channels])
    floors, peaks = (levels[:, round(share * (levels.shape[1] - 1))] for share in (0.1, 0.99))
    drowning = (peaks < _STEADY * floors) & (peaks > _LIVELY * floors).any()
    return np.array(~drowning, np.float32)
