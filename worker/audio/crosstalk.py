"""Stereo with a speaker on each channel: noticing that both talk at once, and removing each one's bleed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import FRAME, Samples, loudness, room_tone

#: Each channel's RMS in each frame, with a row for each channel.
Levels = NDArray[np.float64]

#: The two channels of ordinary stereo rise and fall together, so their levels correlate by more than this.
_MAX_LEVEL_CORRELATION = 0.7
#: A channel is active in a frame that reaches this fraction of its peak level, and this multiple of its noise level.
_MIN_PEAK_FRACTION, _MIN_NOISE_RATIO = 0.1, 3.0
#: A channel whose peak is below this fraction of the other's has only noise or bleed.
_MIN_BALANCE = 0.02
#: A channel has a sound of its own where it is this many times louder than the other's bleed into it.
_MIN_BLEED_RATIO = 2.5
#: About a third of a second, or one word.
_MIN_OVERLAP_FRAMES = 10
#: Levels are compared as their maximum over this many frames on each side, since bleed comes late and lingers.
_SMOOTHING_FRAMES = 2
#: A channel is kept for this many frames around its own sound, so that quiet word edges survive.
_MARGIN_FRAMES = 6


def talk_at_once(levels: Levels) -> bool:
    """Whether the two channels have different sounds at the same time, of which a mix would bury one."""
    centred = levels - levels.mean(axis=1, keepdims=True)
    products = centred @ centred.T
    if products[0, 1] >= _MAX_LEVEL_CORRELATION * np.sqrt(products[0, 0] * products[1, 1]):
        return False
    peaks = levels.max(axis=1)
    if peaks.min() < _MIN_BALANCE * peaks.max():
        return False
    return bool(np.count_nonzero(_has_own_sound(levels).all(axis=0)) >= _MIN_OVERLAP_FRAMES)


def without_bleed(frames: Samples) -> list[Samples]:
    """The two channels. Where one has only the other's speaker, that is replaced, or it would be transcribed twice."""
    channels = [np.array(frames[:, number]) for number in range(2)]
    levels = np.array([loudness(channel) for channel in channels])
    is_own = _nearby_max(_has_own_sound(levels), _MARGIN_FRAMES)
    for number, channel in enumerate(channels):
        is_bleed = np.repeat(is_own[1 - number] & ~is_own[number], FRAME)
        noise = room_tone(int(is_bleed.sum()), np.quantile(levels[number], 0.05))
        channel[: len(is_bleed)][is_bleed] = noise
    return channels


def _has_own_sound(levels: Levels) -> NDArray[np.bool_]:
    noise, peak = np.quantile(levels, [0.05, 0.99], axis=1, keepdims=True)
    smoothed = _nearby_max(levels, _SMOOTHING_FRAMES)
    is_audible = smoothed > _MIN_NOISE_RATIO * noise
    is_active = is_audible & (smoothed > _MIN_PEAK_FRACTION * peak)
    is_own = np.zeros(levels.shape, np.bool_)
    for own, other in ((0, 1), (1, 0)):
        # The bleed is the least that this channel has of the other's level while the other is active.
        ratios = smoothed[own, is_active[other]] / smoothed[other, is_active[other]]
        bleed = np.quantile(ratios, 0.1) if len(ratios) else 0
        is_own[own] = is_active[own] & (smoothed[own] > _MIN_BLEED_RATIO * bleed * smoothed[other])
    return is_own


def _nearby_max(values: NDArray[Any], reach: int) -> NDArray[Any]:
    padded = np.pad(values, ((0, 0), (reach, reach)))
    nearby: NDArray[Any] = np.lib.stride_tricks.sliding_window_view(padded, 2 * reach + 1, axis=1).max(axis=2)
    return nearby
