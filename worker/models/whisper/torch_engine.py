"""Whisper on torch, for CUDA, Apple's GPU and the CPU. Only samples go to the device, and only results return."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.runtime.attention import (
    attend_by_products,
    attend_with_folded_bias,
    faster_attention,
)
from speechfleet.worker.models.runtime.budget import free_bytes, group_by_length, seconds_that_fit
from speechfleet.worker.models.runtime.grouping import run_in_groups
from speechfleet.worker.models.runtime.torch_layers import (
    TorchWeights,
    attend,
    capability,
    inference,
    noise_like,
)
from speechfleet.worker.models.runtime.torch_mel import TorchMelPower
from speechfleet.worker.models.whisper.checkpoint import Checkpoint
from speechfleet.worker.models.whisper.engine import Alignment, Hypothesis, KnownText, PositionSpans
from speechfleet.worker.models.whisper.features import POSITIONS, frames_in, positions_in, sample_positions
from speechfleet.worker.models.whisper.torch_alignment import align
from speechfleet.worker.models.whisper.torch_network import Network
from speechfleet.worker.models.whisper.torch_rows import (
    CROSS_POSITIONS,
    DecoderRows,
    TorchEncoderOutput,
    aligned,
    cache_values_per_row,
    stack_biases,
)
from speechfleet.worker.models.whisper.torch_search import BatchSearch
from speechfleet.worker.models.whisper.vocabulary import Vocabulary
from speechfleet.worker.residency.probes import trim_heap

#: The batch limits on a CPU or Apple's GPU, which use the host's memory. Rows are the windows decoded at once.
_HOST_BATCH_SECONDS = 160
_HOST_ROWS = 8
_HOST_CACHE_BYTES = 2**30
_MAX_GPU_BATCH_SECONDS = 3840
_MAX_GPU_ROWS = 64
#: The KV caches stay allocated while the unit is loaded, so they get only this fraction of a GPU's free memory.
_GPU_CACHE_FRACTION = 0.1
#: The maximum positions in one call of the encoder, and the fraction of them that may be padding.
_HOST_GROUP, _GPU_GROUP = (3_000, 0.05), (36_000, 0.15)
#: On a GPU, a window with more encoder positions than this is padded to the full 30 s. Shortened padding needs an
#: attention bias, and attention without one is much faster.
_GPU_MAX_SHORT_POSITIONS = 1250
#: The size of the examples on which the ways to attend are timed.
_TRIAL_ROWS, _TRIAL_POSITIONS = 24, 896


class TorchEngine:
    @inference()
    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary, threads: int, device: str) -> None:
        torch.set_num_threads(threads)
        self._vocabulary = vocabulary
        self._shape = checkpoint.shape
        self._device = torch.device(device)
        is_gpu = self._device.type == "cuda"
        is_half = capability(self._device) >= 7 or self._device.type == "mps"
        self.precision = torch.float16 if is_half else torch.float32
        self._network = Network(TorchWeights(checkpoint, self._device, self.precision), self._shape)
        self._mel = TorchMelPower(self._shape.num_mel_bins, self._device)
        self._language_tokens = self._tensor(list(vocabulary.languages.values()))
        cache_bytes = _GPU_CACHE_FRACTION * free_bytes(device) if is_gpu else _HOST_CACHE_BYTES
        rows = int(cache_bytes // (cache_values_per_row(self._shape) * self.precision.itemsize))
        max_rows = _MAX_GPU_ROWS if is_gpu else _HOST_ROWS
        self.rows = DecoderRows(self._network, vocabulary, max(2, min(max_rows, rows)))
        self.search = BatchSearch(self.rows, vocabulary, self._device)
        self._max_short_positions = _GPU_MAX_SHORT_POSITIONS if is_gpu else POSITIONS
        self._group = _GPU_GROUP if is_gpu else _HOST_GROUP
        self.batch_seconds = _HOST_BATCH_SECONDS
        if is_gpu:
            self.batch_seconds = seconds_that_fit(device, self._bytes_per_second(), _MAX_GPU_BATCH_SECONDS)
            self._choose_attention()
        if self.search.graphs.is_on:
            tone = np.sin(np.arange(4_000, dtype=np.float32) / 5)
            self.search.verify_graphs(*self.encode([tone], short=True))

    def features(self, samples: Samples) -> Samples:
        """Return the samples unchanged, since `encode` computes the spectrogram on the device."""
        return samples

    @inference()
    def encode(self, features: Sequence[Samples], *, short: bool) -> list[TorchEncoderOutput]:
        sampled = []
        for samples in features:
            count = positions_in(len(samples))
            is_short = short and count <= self._max_short_positions
            sampled.append(sample_positions(count if is_short else POSITIONS))
        encoded = {}
        for group in group_by_length([len(positions) for positions, _ in sampled], *self._group):
            states = self._encode([features[at] for at in group], [sampled[at] for at in group])
            for at, own in zip(group, states, strict=True):
                _, bias = sampled[at]
                encoded[at] = TorchEncoderOutput(own[: len(bias)], bias)
        return [encoded[at] for at in range(len(features))]

    @inference()
    def languages(
        self, windows: Sequence[TorchEncoderOutput], spans: Sequence[PositionSpans]
    ) -> list[Samples]:
        def detect(group: list[int]) -> list[Samples]:
            found = self._languages([windows[at] for at in group], [spans[at] for at in group])
            return [own[: len(spans[at].ranges)] for at, own in zip(group, found, strict=True)]

        return run_in_groups(self._decoder_groups(windows), detect)

    @inference()
    def generate(
        self, windows: Sequence[TorchEncoderOutput], prompts: Sequence[list[int]], temperature: float
    ) -> list[Hypothesis]:
        return self.search(windows, prompts, temperature)

    @inference()
    def align(self, windows: Sequence[TorchEncoderOutput], texts: Sequence[KnownText]) -> list[Alignment]:
        def align_group(group: list[int]) -> list[Alignment]:
            return align(
                self._network, self._vocabulary, [windows[at] for at in group], [texts[at] for at in group]
            )

        return run_in_groups(self._decoder_groups(windows), align_group)

    def release_memory(self) -> None:
        if self._device.type == "cpu":
            trim_heap()

    def _decoder_groups(self, windows: Sequence[TorchEncoderOutput]) -> Iterator[list[int]]:
        """Groups for a single pass of the decoder, which is cheap enough to allow any padding."""
        return group_by_length([len(window.bias) for window in windows], self._group[0], 1)

    def _choose_attention(self) -> None:
        """Time the ways to attend, on a group of short windows and on a decode step over whole ones."""
        shape = self._shape

        def examples(heads: int, queries: int, keys: int) -> list[Tensor]:
            size = (3, _TRIAL_ROWS, heads, keys, shape.d_model // heads)
            noise = noise_like(torch.empty(size, dtype=self.precision, device=self._device))
            return [noise[0, :, :, :queries], noise[1:]]

        short = examples(shape.encoder_attention_heads, _TRIAL_POSITIONS, _TRIAL_POSITIONS)
        self._network.attend_with_bias = faster_attention(attend_with_folded_bias, *short)
        whole = examples(shape.decoder_attention_heads, 1, CROSS_POSITIONS)
        self.rows.attend_in_step = faster_attention(attend_by_products, *whole)

    def _encode(
        self, windows: Sequence[Samples], sampled: Sequence[tuple[NDArray[np.int64], Samples]]
    ) -> Tensor:
        counts = [len(positions) for positions, _ in sampled]
        # Windows that are padded to the full 30 s need no attention bias, and so get the fastest attention kernel.
        is_whole = min(counts) == POSITIONS
        length = POSITIONS if is_whole else aligned(max(counts))
        # The audio goes to the device first, while the GPU may still be busy. The copies below block until it is idle.
        power = self._mel(windows, 2 * length)
        positions = self._tensor(np.array([np.pad(each, (0, length - len(each))) for each, _ in sampled]))
        bias = self._tensor(stack_biases([each for _, each in sampled], length), self.precision)
        frames = torch.arange(2 * length, device=self._device)
        is_kept = frames < self._tensor([2 * count for count in counts])[:, None, None]
        is_audio = frames < self._tensor([frames_in(len(samples)) for samples in windows])[:, None, None]
        logs = power.mT.clamp(min=1e-10).log10().masked_fill(~is_audio, -10)
        features = (logs.maximum(logs.amax((1, 2), keepdim=True) - 8) + 4) / 4
        return self._network.encode(
            features.to(self.precision), is_kept, positions, None if is_whole else bias
        )

    def _languages(self, windows: Sequence[TorchEncoderOutput], spans: Sequence[PositionSpans]) -> Samples:
        """Language probabilities as [windows, spans, languages].

        Each span gets a start token of its own, whose cross-attention sees only that span and the padding.
        """
        encoded = pad_sequence([window.states for window in windows], batch_first=True)
        biases = stack_biases([window.bias for window in windows], encoded.shape[1])
        biases = biases.repeat(max(len(own.ranges) for own in spans), axis=2)
        for window, own in zip(biases, spans, strict=True):
            for row, span in zip(window[0], own.ranges, strict=False):
                row[: span.start] = row[span.stop : own.audio_positions] = -np.inf
        bias = self._tensor(biases, self.precision)

        def cross_attention(number: int, queries: Tensor) -> Tensor:
            return attend(queries, self._network.cross_keys_values(number, encoded), bias)

        def self_attention(_: int, queries: Tensor, new: Tensor) -> Tensor:
            """A start token attends only to itself, so the result is its own value."""
            return new[1]

        starts = torch.full((len(windows), bias.shape[2]), self._vocabulary.start, device=self._device)
        decoded = self._network.decode(starts, torch.zeros_like(starts), self_attention, cross_attention)
        probabilities: Samples = self._network.logits(decoded, self._language_tokens).softmax(2).cpu().numpy()
        return probabilities

    def _tensor(self, values: object, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self._device)

    def _bytes_per_second(self) -> int:
        """The GPU memory for a second of audio: one encoder layer's activations, and the spectrogram's frames."""
        return int(13 * self._shape.d_model * self.precision.itemsize * POSITIONS // 30 + 500_000)
