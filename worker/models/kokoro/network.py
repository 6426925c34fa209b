"""Kokoro on torch, from tokens to audio. Durations and pitch are always in float32."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.kokoro.checkpoint import Checkpoint
from speechfleet.worker.models.kokoro.frames import FRAME, FrameDecoder, Frames, speech_frames, thin_silence
from speechfleet.worker.models.kokoro.layers import Lengths
from speechfleet.worker.models.kokoro.prosody import Prosody, TextEncoder
from speechfleet.worker.models.kokoro.tiled_vocoder import TiledVocoder
from speechfleet.worker.models.kokoro.transfers import to_device
from speechfleet.worker.models.kokoro.vocoder import Vocoder
from speechfleet.worker.models.runtime.budget import group_by_length
from speechfleet.worker.models.runtime.compiled import Compiling
from speechfleet.worker.models.runtime.grouping import run_in_groups
from speechfleet.worker.models.runtime.torch_layers import inference

#: The max share of a group's tokens that is padding. It is high since each further group repeats the LSTMs' steps,
#: which take as long for one row as for a hundred.
_MAX_PADDING_SHARE = 0.35


class Prompt(NamedTuple):
    """A sentence as the network takes it."""

    tokens: Sequence[int]
    #: The first half conditions the decoder and the vocoder, and the second half the prosody.
    style: Samples


class _Decoded(NamedTuple):
    frames: Frames
    #: Which of `frames` are kept in the audio.
    speech: slice
    #: The sample of the kept audio at which each token starts, followed by the last one's end.
    edges: list[int]


class KokoroNetwork:
    def __init__(
        self, checkpoint: Checkpoint, precision: torch.dtype, threads: int, compiling: Compiling | None = None
    ) -> None:
        self.precision = precision
        self._device = checkpoint.device
        self._prosody = Prosody(checkpoint)
        self._text = TextEncoder(checkpoint)
        self._decoder = FrameDecoder(checkpoint, precision)
        self._vocoder = TiledVocoder(Vocoder(checkpoint, precision, compiling), self._device, threads)

    @inference()
    def record_graphs(self, example: Prompt) -> None:
        self._vocoder.record_graphs(self._decode([example], trim_silence=True)[0].frames)

    @inference()
    def __call__(
        self, prompts: Sequence[Prompt], max_tokens: int = 0, *, trim_silence: bool = True
    ) -> list[tuple[Samples, list[int]]]:
        """The audio of each sentence, with the sample at which each token starts and the last one ends.

        Up to `max_tokens` are decoded at once. `trim_silence` skips most of the silence around each sentence.
        """
        groups = group_by_length([len(each.tokens) for each in prompts], max_tokens, _MAX_PADDING_SHARE)
        decoded = run_in_groups(
            groups, lambda group: self._decode([prompts[at] for at in group], trim_silence=trim_silence)
        )
        audio = self._vocoder([each.frames for each in decoded])
        return [
            (samples[each.speech].ravel(), each.edges) for samples, each in zip(audio, decoded, strict=True)
        ]

    def _decode(self, prompts: Sequence[Prompt], *, trim_silence: bool) -> list[_Decoded]:
        """Run all that comes before the vocoder, with a row for each sentence."""
        device = self._device
        lengths = Lengths.of([len(each.tokens) + 2 for each in prompts], device)
        tokens = self._padded([[0, *each.tokens, 0] for each in prompts])
        timbres, manners = np.hsplit(np.stack([each.style for each in prompts]), 2)
        timbre, manner = to_device(timbres, device), to_device(manners, device)

        token_frames, features = self._prosody.durations(tokens, manner, lengths)
        durations = token_frames.cpu().numpy()
        frames = Lengths.of(durations.sum(1).tolist(), device)
        rows = torch.arange(len(prompts), device=device)[:, None]
        each_frame = rows, self._padded([np.arange(len(row)).repeat(row) for row in durations])
        text = self._text(tokens, lengths)[each_frame]
        pitch, energy = self._prosody.curves(features[each_frame], manner, frames)
        pitches, energies = torch.stack([pitch, energy]).view(2, len(prompts), -1, 2).cpu().numpy()
        decoded = self._decoder(text, pitch, energy, timbre, frames)

        spans = [
            speech_frames(row[:count].mean(1)) if trim_silence else range(count)
            for row, count in zip(energies, frames.sizes, strict=True)
        ]
        picks, weights = zip(*map(thin_silence, spans, frames.sizes), strict=True)
        picked = decoded[rows, self._padded(picks)]
        results = []
        for row, (span, own) in enumerate(zip(spans, picks, strict=True)):
            kept = Frames(picked[row, : len(own)], pitches[row, own], weights[row], timbres[row])
            start = own.searchsorted(span.start)
            edges = (durations[row, : lengths.sizes[row] - 1].cumsum() - span.start) * FRAME
            results.append(_Decoded(kept, slice(start, start + len(span)), edges.tolist()))
        return results

    def _padded(self, rows: Sequence[Sequence[int] | np.ndarray]) -> torch.Tensor:
        padded = np.zeros((len(rows), max(map(len, rows))), np.int64)
        for target, row in zip(padded, rows, strict=True):
            target[: len(row)] = row
        return to_device(padded, self._device)
