"""Audio inside a worker: mono float32 at 16 kHz, and its loudness."""

import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

RATE = 16_000
Samples = NDArray[np.float32]

#: The samples in a frame of 32 ms, which is the unit of loudness and of the VAD.
FRAME = 512
_MEAN = np.full(FRAME, 1 / FRAME, np.float32)
_RAMP = np.arange(FRAME, dtype=np.float32) / FRAME
#: Loudness is measured this many frames at a time, so that its temporary copy stays in the CPU's cache.
_CACHED_FRAMES = 128
#: The gain is set by the level that this many frames reach, and not by the peak, so that a click can't lower it.
_LOUD_FRAMES = 8
_TARGET_RMS = 0.1
_MAX_GAIN = 2_000.0
#: A frame gets extra gain if all frames within `_REACH_FRAMES` of it are `_QUIET_RATIO` times (10 dB) quieter than the
#: audio's loudest stretch. That lifts a quiet speaker beside a loud one.
_REACH_FRAMES, _QUIET_RATIO = 10, 3.0
#: Extra gain is capped so that the noise in pauses stays this many times (30 dB) below the target level.
_MIN_SIGNAL_TO_NOISE = 30.0


def loudness(samples: Samples) -> NDArray[np.float64]:
    """The RMS of each whole frame of 32 ms."""
    frames = samples[: len(samples) // FRAME * FRAME].reshape(-1, FRAME)
    energy = np.empty(len(frames), np.float32)
    for first in range(0, len(frames), _CACHED_FRAMES):
        chunk = frames[first : first + _CACHED_FRAMES]
        centred = chunk - np.vecdot(chunk, _MEAN)[:, None]
        energy[first : first + _CACHED_FRAMES] = np.vecdot(centred, centred)
    rms: NDArray[np.float64] = np.sqrt(energy / FRAME, dtype=np.float64)
    return rms


def level(samples: Samples) -> Samples:
    """Normalise speech to a standard level, even where a beep or a nearer speaker beside it is far louder."""
    rms = loudness(samples)
    if not rms.any():
        return samples
    # The loudest quarter of a second sets the minimum gain.
    ranked = np.sort(rms)
    loud = ranked[-min(_LOUD_FRAMES, len(rms))]
    noise = _quantile(ranked, 0.1)
    spread = np.concatenate([np.zeros(_REACH_FRAMES), rms, np.zeros(_REACH_FRAMES)])
    nearby = spread[np.arange(len(rms)) + np.arange(2 * _REACH_FRAMES + 1)[:, None]].max(axis=0)
    local_level = np.minimum(loud, np.maximum(nearby * _QUIET_RATIO, noise * _MIN_SIGNAL_TO_NOISE))
    gains = _TARGET_RMS / np.maximum(local_level, _TARGET_RMS / _MAX_GAIN)
    # The gain is interpolated linearly between the middles of neighbouring frames.
    corners = np.concatenate([gains[:1], gains, gains[-1:], gains[-1:]], dtype=np.float32)[:, None]
    gain = ((corners[1:] - corners[:-1]) * _RAMP + corners[:-1]).reshape(-1)
    # Subtracting the median removes any DC offset.
    levelled: Samples = samples - np.float32(_quantile(np.sort(samples[::16]), 0.5))
    levelled *= gain[FRAME // 2 : FRAME // 2 + len(samples)]
    return levelled.clip(-2, 2, out=levelled)


def _quantile(ranked: NDArray[np.floating[Any]], fraction: float) -> float:
    """A quantile of sorted values. It replaces `np.quantile`, whose overhead alone costs far more than this."""
    index = fraction * (len(ranked) - 1)
    low, high = ranked[math.floor(index)].item(), ranked[math.ceil(index)].item()
    return float(low + (high - low) * (index % 1))


def rechunk(chunks: Iterable[Samples], size: int) -> Iterator[Samples]:
    """Regroup samples into chunks of `size`. The last chunk may be shorter, or up to 1.5 times `size`."""
    pending: list[Samples] = []
    count = 0
    for chunk in chunks:
        pending.append(chunk)
        count += len(chunk)
        while count >= size * 3 // 2:
            joined = np.concatenate(pending) if len(pending) > 1 else pending[0]
            yield joined[:size]
            pending = [joined[size:]]
            count -= size
    if count:
        yield np.concatenate(pending)


@cache
def _pink_noise() -> Samples:
    count = 8 * RATE
    spectrum = np.fft.rfft(np.random.default_rng(0).normal(size=count))
    noise = np.fft.irfft(spectrum / np.sqrt(np.fft.rfftfreq(count, 1 / RATE) + 10))
    return np.array(noise / noise.std(), np.float32)


def room_tone(count: int, rms: float) -> Samples:
    """Pink noise to stand for a quiet room. It is always the same, so a job that is run again gives the same text."""
    return np.resize(_pink_noise(), count) * np.float32(rms)
