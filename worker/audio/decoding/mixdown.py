"""Mixing channels down to one without losing speech, and finding the channels that differ."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import FRAME, RATE, Samples

_BESIDE_CENTRE = 0.3
_CLEAR_CORRELATION, _COPY_CORRELATION = 0.1, 0.98
#: How far a channel's loudest moments stand above its quiet ones.
_STEADY, _LIVELY = 1.6, 4.0


class Mixdown:
    """A weighted mean, in which a channel wired the wrong way round is turned back so that it can't cancel."""

    def __init__(self, channels: Sequence[str], rate: int) -> None:
        self._frame = FRAME * max(1, round(rate / RATE))
        self._mean = np.full(self._frame, 1 / self._frame, np.float32)
        surround = len(channels) > 3 and "FC" in channels
        weights = [_BESIDE_CENTRE if surround and name != "FC" else 1.0 for name in channels]
        self._weights = np.array(weights, np.float32) / np.float32(sum(weights))

    def __call__(self, channels: Sequence[Samples]) -> Samples:
        if len(channels) == 1:
            return channels[0]
        weights = self._weights * self._corrections(channels)
        mixed: Samples = channels[0] * weights[0]
        for channel, weight in zip(channels[1:], weights[1:], strict=True):
            mixed += channel * weight
        return mixed

    def _corrections(self, channels: Sequence[Samples]) -> Samples:
        """For each channel 1, or -1 to turn it back, or 0. They depend on these samples alone."""
        if not (count := len(channels[0]) // self._frame):
            return np.ones(len(channels), np.float32)
        framed = [channel[: count * self._frame].reshape(count, -1) for channel in channels]
        means = [np.vecdot(each, self._mean) for each in framed]

        @cache
        def covariance(one: int, other: int) -> NDArray[np.float64]:
            """For each frame. It centres no copy of the samples, which would cost more than the mixing."""
            products = np.vecdot(framed[one], framed[other]) / self._frame
            return np.array(products - means[one] * means[other], np.float64)

        variances = np.array([covariance(each, each) for each in range(len(channels))]).clip(0)
        energy = variances.sum(axis=1)
        shared = np.array([covariance(each, int(energy.argmax())).sum() for each in range(len(channels))])
        return _polarity(energy, shared) * _worth_hearing(np.sqrt(variances))


def distinct_channels(frames: Samples) -> Iterator[tuple[int, Samples]]:
    """Each channel with its number, without those that are copies of a louder one, as when mono is saved as stereo."""
    shared = np.einsum("nc,nd->cd", frames, frames, dtype=np.float64)
    sizes = np.sqrt(np.diag(shared))
    is_copy = np.abs(shared) > _COPY_CORRELATION * np.outer(sizes, sizes)
    for at, copies in enumerate(is_copy):
        if not copies.any() or at == np.argmax(copies & (2 * sizes >= sizes[copies].max())):
            yield at, np.ascontiguousarray(frames[:, at])


def _polarity(energy: NDArray[np.float64], shared: NDArray[np.float64]) -> Samples:
    """`shared` is each channel's covariance with the loudest. The first that is related to it keeps its sign."""
    is_related = np.abs(shared) > _CLEAR_CORRELATION * np.sqrt(energy * energy.max())
    is_inverted = is_related & (shared * shared[is_related.argmax()] < 0)
    return np.where(is_inverted, -1, 1).astype(np.float32)


def _worth_hearing(levels: NDArray[np.float64]) -> Samples:
    """Zero for a channel of steady hiss or hum, if another rises and falls as speech does."""
    if levels.shape[1] < RATE / FRAME:
        return np.ones(len(levels), np.float32)
    levels = np.sort(levels)
    floors, peaks = (levels[:, round(share * (levels.shape[1] - 1))] for share in (0.1, 0.99))
    drowning = (peaks < _STEADY * floors) & (peaks > _LIVELY * floors).any()
    return np.array(~drowning, np.float32)
