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
from speechfleet.worker.models.kokoro.vocoder import FRAME, Cores, FrameDecoder, Vocoder
from speechfleet.worker.models.runtime.budget import group_by_length
from speechfleet.worker.models.runtime.torch_layers import inference

#: The max share of a vocoder batch's frames that is padding.
_MAX_PADDING_SHARE = 0.25
#: A frame with less predicted energy is silence, about 50 dB below speech.
_SILENT_ENERGY = -3
#: The frames of silence that are kept at each end of a sentence.
_MARGIN_FRAMES = 3
#: The silence around a sentence is cut from the audio, so only one in this many of its frames is vocoded.
_SILENCE_STRIDE = 4


class KokoroNetwork:
    def __init__(self, path: Path, device: str, threads: int) -> None:
        checkpoint = Checkpoint(path, torch.device(device))
        self._device = checkpoint.device
        self._decoder = FrameDecoder(checkpoint)
        self._vocoder = Vocoder(checkpoint)
        self._prosody = Prosody(checkpoint)
        self._text = TextEncoder(checkpoint)
        self._pool = ThreadPoolExecutor(threads, initializer=_use_one_core)

    @inference()
    def __call__(
        self,
        sentences: Sequence[Sequence[int]],
        styles: Sequence[Samples],
        max_frames: int = 0,
        *,
        trim_silence: bool = True,
    ) -> list[tuple[Samples, list[int]]]:
        """The audio of each sentence, with the sample at which each token starts and the last one ends.

        The vocoder takes up to `max_frames` at once. `trim_silence` skips most of the silence around each sentence.
        """
        lengths = Lengths.of([len(each) + 2 for each in sentences], self._device)
        padded = pad_sequence([torch.tensor([0, *each, 0]) for each in sentences], batch_first=True)
        tokens = padded.to(self._device)
        # Half of a style vector conditions the decoder and the vocoder, and the other half the prosody.
        timbre, manner = torch.tensor(np.stack(styles), device=self._device).chunk(2, 1)
        durations, features = self._prosody.durations(tokens, manner, lengths)
        token_of_frame = [torch.repeat_interleave(each) for each in durations.cpu()]
        rows = torch.arange(len(sentences), device=self._device)[:, None]
        each_frame = rows, pad_sequence(token_of_frame, batch_first=True).to(self._device)
        frames = Lengths.of(list(map(len, token_of_frame)), self._device)
        pitch, energy = self._prosody.curves(features[each_frame], manner, frames)
        decoded = self._decoder(self._text(tokens, lengths)[each_frame], pitch, energy, timbre, frames)

        frame_energy = energy.view(len(rows), -1, 2).mean(2).cpu().numpy()
        spans = [
            _speech_frames(row[:count]) if trim_silence else range(count)
            for row, count in zip(frame_energy, frames.sizes, strict=True)
        ]
        picked, weights = zip(*map(_thin_silence, spans, frames.sizes), strict=True)
        threads = torch.get_num_threads() if self._device.type == "cpu" else 1
        cores = Cores(threads, self._pool.map) if threads > 1 else Cores()
        audio = {}
        for group in group_by_length(list(map(len, picked)), max_frames, _MAX_PADDING_SHARE):
            picks = self._padded([picked[row] for row in group])
            group_weights = self._padded([weights[row] for row in group])
            kept = Lengths(tuple(len(picked[row]) for row in group), group_weights[:, None].float())
            x, curve = (
                each.unflatten(1, (-1, 2))[rows[group], picks].flatten(1, 2) for each in (decoded, pitch)
            )
            curve = kept.upsampled(2).zero_padding(curve)
            made = self._vocoder(x, curve, timbre[group], kept, cores).cpu().numpy()
            for row, samples in zip(group, made, strict=True):
                start = picked[row].index(spans[row].start) * FRAME
                audio[row] = samples[start : start + len(spans[row]) * FRAME]
        ends = durations.cumsum(1).cpu().numpy()
        return [
            (audio[row], ((ends[row, : count - 1] - spans[row].start) * FRAME).tolist())
            for row, count in enumerate(lengths.sizes)
        ]

    def _padded(self, rows: Sequence[Sequence[float]]) -> torch.Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(self._device)


def _use_one_core() -> None:
    # A thread's first call to torch resets its thread count to the process's. Make that call now, so that it can't undo
    # the next line.
    torch.get_num_threads()
    torch.set_num_threads(1)


def _speech_frames(energy: Samples) -> range:
    """The frames of speech, without the 0.25 to 0.5 s of silence at each end, which costs as much to vocode."""
    loud = np.flatnonzero(energy > _SILENT_ENERGY)
    if not len(loud):
        return range(len(energy))
    return range(max(0, loud[0] - _MARGIN_FRAMES), min(len(energy), loud[-1] + 1 + _MARGIN_FRAMES))


def _thin_silence(speech: range, count: int) -> tuple[list[int], list[float]]:
    """The frames to vocode: all of `speech` and a few of the silence, and how many frames each stands for.

    The vocoder normalises over all frames, so with no silence it would lose a sentence's weak first and last phonemes.
    """
    picks, weights = [], []
    before, after = range(speech.start), range(speech.stop, count)
    for frames, stride in ((before, _SILENCE_STRIDE), (speech, 1), (after, _SILENCE_STRIDE)):
        for first in range(0, len(frames), stride):
            group = frames[first : first + stride]
            picks.append(group[len(group) // 2])
            weights.append(float(len(group)))
    return picks, weights
