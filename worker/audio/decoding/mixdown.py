"""Mixing channels down to one without losing speech, and finding the channels that differ."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.crosstalk import talk_at_once
from speechfleet.worker.audio.samples import FRAME, RATE, Samples

#: In surround audio, speech is in the centre channel, so each other channel gets only this weight.
_SURROUND_WEIGHT = 0.3
#: Two channels carry the same signal, possibly inverted, if their correlation exceeds this.
_MIN_RELATED_CORRELATION = 0.1
_MIN_COPY_CORRELATION = 0.98
#: Thresholds for a channel's peak level divided by its noise floor. A channel below the first is steady hiss or hum,
#: and is muted if another channel is above the second, as speech is.
_MAX_NOISE_RATIO, _MIN_SPEECH_RATIO = 1.6, 4.0


class Mixdown:
    """A weighted mean of channels.

    A channel with inverted polarity is flipped first, so that it can't cancel another.
    """

    def __init__(self, channels: Sequence[str], rate: int) -> None:
        #: Whether the latest chunk was stereo with two speakers at once.
        self.has_overlap = False
        self._frame = FRAME * max(1, round(rate / RATE))
        self._mean = np.full(self._frame, 1 / self._frame, np.float32)
        surround = len(channels) > 3 and "FC" in channels
        weights = [_SURROUND_WEIGHT if surround and name != "FC" else 1.0 for name in channels]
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
        """A factor for each channel: 1 to keep it, -1 to flip it, or 0 to mute it.

        The factors depend on this chunk alone, so they are the same wherever reading began.
        """
        count = len(channels[0]) // self._frame
        self.has_overlap = False
        if not count:
            return np.ones(len(channels), np.float32)
        framed = [channel[: count * self._frame].reshape(count, -1) for channel in channels]
        means = [np.vecdot(each, self._mean) for each in framed]

        @cache
        def covariance(one: int, other: int) -> NDArray[np.float64]:
            """Two channels' covariance in each frame, as E[xy] - E[x]E[y], which avoids a slow mean-centred copy."""
            products = np.vecdot(framed[one], framed[other]) / self._frame
            return np.array(products - means[one] * means[other], np.float64)

        variances = np.array([covariance(each, each) for each in range(len(channels))]).clip(0)
        energy = variances.sum(axis=1)
        covariances = np.array(
            [covariance(each, int(energy.argmax())).sum() for each in range(len(channels))]
        )
        levels = np.sqrt(variances)
        self.has_overlap = len(channels) == 2 and talk_at_once(levels)
        return _polarity(energy, covariances) * _noise_gate(levels)


def distinct_channels(frames: Samples) -> Iterator[tuple[int, Samples]]:
    """Yield each channel with its number, leaving out copies of another channel, as when mono is saved as stereo."""
    products = np.einsum("nc,nd->cd", frames, frames, dtype=np.float64)
    norms = np.sqrt(np.diag(products))
    is_copy = np.abs(products) > _MIN_COPY_CORRELATION * np.outer(norms, norms)
    for channel, copies in enumerate(is_copy):
        if copies.any():
            # Of channels that copy each other, keep only the first that is at least half as loud as the loudest.
            is_loud_copy = copies & (2 * norms >= norms[copies].max())
            if channel != np.argmax(is_loud_copy):
                continue
        yield channel, np.ascontiguousarray(frames[:, channel])


def _polarity(energy: NDArray[np.float64], covariances: NDArray[np.float64]) -> Samples:
    """-1 for each inverted channel, and 1 for the others.

    `covariances` has each channel's covariance with the loudest. The first channel that correlates with the loudest
    keeps its sign.
    """
    is_related = np.abs(covariances) > _MIN_RELATED_CORRELATION * np.sqrt(energy * energy.max())
    is_inverted = is_related & (covariances * covariances[is_related.argmax()] < 0)
    return np.where(is_inverted, -1, 1).astype(np.float32)


def _noise_gate(levels: NDArray[np.float64]) -> Samples:
    """0 for a channel of steady hiss or hum, if another channel rises and falls as speech does. Otherwise 1."""
    if levels.shape[1] < RATE / FRAME:
        return np.ones(len(levels), np.float32)
    levels = np.sort(levels)
    floors, peaks = (levels[:, round(quantile * (levels.shape[1] - 1))] for quantile in (0.1, 0.99))
    is_noise = (peaks < _MAX_NOISE_RATIO * floors) & (peaks > _MIN_SPEECH_RATIO * floors).any()
    return np.array(~is_noise, np.float32)
