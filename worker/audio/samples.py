"""Audio inside a worker: mono float32 at 16 kHz, and its loudness."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

RATE = 16_000
Samples = NDArray[np.float32]

#: The 32 ms by which loudness and voice activity are measured.
FRAME = 512
_MEAN = np.full(FRAME, 1 / FRAME, np.float32)
_RAMP = np.arange(FRAME, dtype=np.float32) / FRAME
#: Loudness is measured this many frames at a time, so that its temporary copy stays in the CPU's cache.
_CACHED_FRAMES = 128
_LOUD_FRAMES = 8
_TARGET_RMS = 0.1
_MAX_GAIN = 2_000.0
#: A stretch gets more gain when nothing within this many frames comes within 10 dB of the loudest.
_REACH, _SLACK = 10, 3.0
#: But never so much that the noise in the pauses comes within 30 dB of speech.
_ABOVE_NOISE = 30.0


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
    """Bring speech to an ordinary level, also where a beep or a nearer speaker beside it is far louder."""
    rms = loudness(samples)
    if not rms.any():
        return samples
    # The loudest quarter of a second sets the least gain. A click is too short to count.
    ranked = np.sort(rms)
    loud, noise = ranked[-min(_LOUD_FRAMES, len(rms))], _quantile(ranked, 0.1)
    spread = np.concatenate([np.zeros(_REACH), rms, np.zeros(_REACH)])
    nearby = spread[np.arange(len(rms)) + np.arange(2 * _REACH + 1)[:, None]].max(axis=0)
    heard = np.minimum(loud, np.maximum(nearby * _SLACK, noise * _ABOVE_NOISE))
    gains = _TARGET_RMS / np.maximum(heard, _TARGET_RMS / _MAX_GAIN)
    # The gain runs in a straight line from the middle of each frame to that of the next.
    corners = np.concatenate([gains[:1], gains, gains[-1:], gains[-1:]], dtype=np.float32)[:, None]
    gain = ((corners[1:] - corners[:-1]) * _RAMP + corners[:-1]).reshape(-1)
    levelled: Samples = samples - np.float32(_quantile(np.sort(samples[::16]), 0.5))
    levelled *= gain[FRAME // 2 : FRAME // 2 + len(samples)]
    return levelled.clip(-2, 2, out=levelled)


def _quantile(ranked: NDArray[np.floating[Any]], share: float) -> float:
    """NumPy's own takes far longer to start than this takes in all."""
    place = share * (len(ranked) - 1)
    low, high = ranked[math.floor(place)].item(), ranked[math.ceil(place)].item()
    return float(low + (high - low) * (place % 1))


def in_blocks(runs: Iterable[Samples], size: int) -> Iterator[Samples]:
    """The same samples in blocks of `size`, but for the last, which is up to half a block longer."""
    held: list[Samples] = []
    count = 0
    for run in runs:
        held.append(run)
        count += len(run)
        while count >= size * 3 // 2:
            joined = np.concatenate(held) if len(held) > 1 else held[0]
            yield joined[:size]
            held, count = [joined[size:]], count - size
    if count:
        yield np.concatenate(held)
