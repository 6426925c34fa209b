"""Kokoro on torch, in float32 on every device."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.kokoro.checkpoint import Checkpoint
from speechfleet.worker.models.kokoro.layers import Lengths
from speechfleet.worker.models.kokoro.prosody import Prosody, TextEncoder
from speechfleet.worker.models.kokoro.vocoder import FRAME, Cores, Decoder, Vocoder
from speechfleet.worker.models.runtime.budget import like_lengths
from speechfleet.worker.models.runtime.torch_layers import inference

#: The share of a batch's frames that may be padding.
_PADDING = 0.25
#: Frames with less energy are about 50 dB below speech. So many of them stay at each end.
_SILENT_ENERGY, _MARGIN_FRAMES = -3, 3
#: Of the silence beyond, the vocoder gets one frame in so many.
_THINNING = 4


class Network:
    def __init__(self, path: Path, device: str, threads: int) -> None:
        checkpoint = Checkpoint(path, torch.device(device))
        self._device, self._decoder, self._vocoder = (
            checkpoint.device,
            Decoder(checkpoint),
            Vocoder(checkpoint),
        )
        self._prosody, self._text = Prosody(checkpoint), TextEncoder(checkpoint)
        self._pool = ThreadPoolExecutor(threads, initializer=_use_one_core)

    @inference()
    def __call__(
        self,
        sentences: Sequence[Sequence[int]],
        styles: Sequence[Samples],
        max_frames: int = 0,
        *,
        trims: bool = True,
    ) -> list[tuple[Samples, list[int]]]:
        """Each sentence's sound, with the sample at which each token starts and the last one ends.

        The vocoder takes up to `max_frames` at once. If it `trims`, it skips most of the silence around each sentence.
        """
        lengths = Lengths.of([len(each) + 2 for each in sentences], self._device)
        tokens = pad_sequence([torch.tensor([0, *each, 0]) for each in sentences], batch_first=True).to(
            self._device
        )
        timbre, manner = torch.tensor(np.stack(styles), device=self._device).chunk(2, 1)
        durations, features = self._prosody.durations(tokens, manner, lengths)
        places = [torch.repeat_interleave(each) for each in durations.cpu()]
        rows = torch.arange(len(places), device=self._device)[:, None]
        each_frame = rows, pad_sequence(places, batch_first=True).to(self._device)
        frames = Lengths.of(list(map(len, places)), self._device)
        pitch, energy = self._prosody.curves(features[each_frame], manner, frames)
        decoded = self._decoder(self._text(tokens, lengths)[each_frame], pitch, energy, timbre, frames)
        spans = [
            _sounding(own[:count]) if trims else range(count)
            for own, count in zip(
                energy.view(len(rows), -1, 2).mean(2).cpu().numpy(), frames.steps, strict=True
            )
        ]
        threads = torch.get_num_threads() if self._device.type == "cpu" else 1
        cores, sounds = Cores(threads, self._pool.map) if threads > 1 else Cores(), {}
        thinned = list(map(_thinned, spans, frames.steps))
        for group in like_lengths([len(own) for own, _ in thinned], max_frames, _PADDING):
            picks, weights = (
                pad_sequence([torch.tensor(thinned[row][column]) for row in group], batch_first=True).to(
                    self._device
                )
                for column in (0, 1)
            )
            kept = Lengths(tuple(len(thinned[row][0]) for row in group), weights[:, None].float())
            x, curve = (
                each.unflatten(1, (-1, 2))[rows[group], picks].flatten(1, 2) for each in (decoded, pitch)
            )
            made = self._vocoder(x, kept.times(2).clear(curve), timbre[group], kept, cores).cpu().numpy()
            for row, sound in zip(group, made, strict=True):
                sounds[row] = sound[thinned[row][0].index(spans[row].start) * FRAME :][
                    : len(spans[row]) * FRAME
                ]
        ends = durations.cumsum(1).cpu().numpy()
        return [
            (sounds[row], ((ends[row, : count - 1] - spans[row].start) * FRAME).tolist())
            for row, count in enumerate(lengths.steps)
        ]


def _use_one_core() -> None:
    torch.get_num_threads()  # A thread's first call takes the process's count, which would undo the next line.
    torch.set_num_threads(1)


def _sounding(energy: Samples) -> range:
    """The model puts a quarter to half a second of silence at each end, which would cost as much as speech."""
    if not len(loud := np.flatnonzero(energy > _SILENT_ENERGY)):
        return range(len(energy))
    return range(max(0, loud[0] - _MARGIN_FRAMES), min(len(energy), loud[-1] + 1 + _MARGIN_FRAMES))


def _thinned(span: range, count: int) -> tuple[list[int], list[float]]:
    """The frames that the vocoder gets, and how many each stands for.

    It normalises over all of them, so with no silence at all it would lose a sentence's first and last weak sounds.
    """
    picks, weights = [], []
    for run, step in ((range(span.start), _THINNING), (span, 1), (range(span.stop, count), _THINNING)):
        for first in range(0, len(run), step):
            picks.append((few := run[first : first + step])[len(few) // 2])
            weights.append(float(len(few)))
    return picks, weights
