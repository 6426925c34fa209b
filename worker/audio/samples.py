"""The form that audio has inside a worker: mono float32 at 16 kHz."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

RATE = 16_000
Samples = NDArray[np.float32]

_FRAME = 512
_LOUD_FRAMES = 8
_TARGET_RMS = 0.1
_MAX_GAIN = 2_000.0


def level(samples: Samples) -> Samples:
    """Bring the loudest quarter of a second to an ordinary speaking level. A click is too short to count."""
    frames = samples[: len(samples) // _FRAME * _FRAME].reshape(-1, _FRAME).astype(np.float64)
    if not len(frames):
        return samples
    loud = float(np.sort(frames.std(axis=1))[-min(_LOUD_FRAMES, len(frames))])
    gain = min(_TARGET_RMS / loud, _MAX_GAIN) if loud else 1.0
    levelled: Samples = np.clip((samples - samples.mean()) * np.float32(gain), -2, 2)
    return levelled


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
