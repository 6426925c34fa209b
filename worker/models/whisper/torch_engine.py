"""Whisper on torch, for CUDA, Apple's GPU and the CPU. Only samples go to the device, and only results return."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.runtime.budget import free_bytes, like_lengths, seconds_that_fit
from speechfleet.worker.models.runtime.torch_layers import TorchWeights, attend, capability, inference
from speechfleet.worker.models.runtime.torch_mel import TorchMelPower
from speechfleet.worker.models.whisper.checkpoint import Checkpoint
from speechfleet.worker.models.whisper.engine import Attempt, Spans
from speechfleet.worker.models.whisper.features import POSITIONS, frames_in, positions_in, sample_positions
from speechfleet.worker.models.whisper.torch_network import Network
from speechfleet.worker.models.whisper.torch_rows import Encoded, Rows, aligned, stack_biases, values_a_row
from speechfleet.worker.models.whisper.torch_search import BatchSearch
from speechfleet.worker.models.whisper.vocabulary import Vocabulary
from speechfleet.worker.models.whisper.words import read_attention
from speechfleet.worker.residency.probes import trim_heap

#: Where the device's memory is the host's: the audio in a batch, the decoder's rows, and their caches' bytes.
_HOST_SECONDS, _HOST_ROWS, _HOST_CACHE_BYTES = 160, 8, 2**30
#: On a GPU. The caches stay while the unit is loaded, so they get only a share of the free memory.
_MAX_SECONDS, _MAX_ROWS, _CACHE_SHARE = 3840, 64, 0.1
#: The positions in one run of the encoder, and the share of them that may be padding.
_HOST_GROUP, _GPU_GROUP = (3_000, 0.05), (36_000, 0.15)
#: A longer window is encoded whole on a GPU, where attention with no bias is much faster.
_GPU_MAX_SAMPLED = 1250


class TorchEngine:
    @inference()
    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary, threads: int, device: str) -> None:
        torch.set_num_threads(threads)
        self._vocabulary, self._shape, self._device = vocabulary, checkpoint.shape, torch.device(device)
        is_gpu = self._device.type == "cuda"
        is_half = capability(self._device) >= 7 or self._device.type == "mps"
        self.precision = torch.float16 if is_half else torch.float32
        self._network = Network(TorchWeights(checkpoint, self._device, self.precision), self._shape)
        self._mel = TorchMelPower(self._shape.num_mel_bins, self._device)
        self._language_tokens = self._tensor(list(vocabulary.languages.values()))
        room = _CACHE_SHARE * free_bytes(device) if is_gpu else _HOST_CACHE_BYTES
        rows = int(room // (values_a_row(self._shape) * self.precision.itemsize))
        self.rows = Rows(self._network, vocabulary, max(2, min(_MAX_ROWS if is_gpu else _HOST_ROWS, rows)))
        self.search = BatchSearch(self.rows, vocabulary, self._device)
        self._max_sampled = _GPU_MAX_SAMPLED if is_gpu else POSITIONS
        self._group = _GPU_GROUP if is_gpu else _HOST_GROUP
        self.batch_seconds = _HOST_SECONDS
        if is_gpu:
            self.batch_seconds = seconds_that_fit(device, self._bytes_a_second(), _MAX_SECONDS)
        if self.search.graphs.is_on:
            tone = np.sin(np.arange(4_000, dtype=np.float32) / 5)
            self.search.verify_graphs(*self.encode([tone], short=True))

    def features(self, samples: Samples) -> Samples:
        """The spectrogram is left to the device."""
        return samples

    @inference()
    def encode(self, features: Sequence[Samples], *, short: bool) -> list[Encoded]:
        heard = (positions_in(len(each)) for each in features)
        sampled = [
            sample_positions(count if short and count <= self._max_sampled else POSITIONS) for count in heard
        ]
        encoded = {}
        for group in like_lengths([len(positions) for positions, _ in sampled], *self._group):
            states = self._encode([features[at] for at in group], [sampled[at] for at in group])
            for at, own in zip(group, states, strict=True):
                encoded[at] = Encoded(own[: len(sampled[at][1])], sampled[at][1])
        return [encoded[at] for at in range(len(features))]

    @inference()
    def languages(self, windows: Sequence[Encoded], spans: Sequence[Spans]) -> list[list[dict[str, float]]]:
        found: dict[int, Samples] = {}
        for group in like_lengths([len(window.bias) for window in windows], self._group[0], 1):
            probabilities = self._languages([windows[at] for at in group], [spans[at] for at in group])
            found.update(zip(group, probabilities, strict=True))
        return [
            [
                dict(zip(self._vocabulary.languages, row, strict=True))
                for row in found[at][: len(own.each)].tolist()
            ]
            for at, own in enumerate(spans)
        ]

    @inference()
    def generate(
        self, windows: Sequence[Encoded], prompts: Sequence[list[int]], temperature: float
    ) -> list[Attempt]:
        return self.search(windows, prompts, temperature)

    @inference()
    def align(
        self, window: Encoded, prompt: list[int], tokens: list[int], heard: int
    ) -> tuple[NDArray[np.int64], list[float]]:
        network, given = self._network, self._tensor([[*prompt, self._vocabulary.no_timestamps, *tokens]])
        bias, timing_heads = (
            self._tensor(window.bias[None, None, None], self.precision),
            self._shape.timing_heads,
        )
        attentions = []

        def to_text(_: int, queries: Tensor, new: Tensor) -> Tensor:
            return attend(queries, new, is_causal=True)

        def to_sound(number: int, queries: Tensor) -> Tensor:
            stacked = network.cross_keys(number, window.states[None])
            for head in (head for layer, head in timing_heads if layer == number):
                scores = queries[0, head, len(prompt) :].float() @ stacked[0, 0, head, :heard].float().T
                attentions.append((scores * stacked.shape[-1] ** -0.5).softmax(1))
            return attend(queries, stacked, bias)

        decoded = network.decode(given, torch.arange(given.shape[1], device=self._device), to_text, to_sound)
        probabilities = network.logits(decoded[0, len(prompt) : -1])[:, : self._vocabulary.end].softmax(1)
        own = probabilities.gather(1, given[0, len(prompt) + 1 :, None].clamp(max=self._vocabulary.end - 1))
        return read_attention(torch.stack(attentions).mean(0, keepdim=True).cpu().numpy()), own[:, 0].tolist()

    def release_memory(self) -> None:
        if self._device.type == "cpu":
            trim_heap()

    def _encode(
        self, sounds: Sequence[Samples], sampled: Sequence[tuple[NDArray[np.int64], Samples]]
    ) -> Tensor:
        counts = [len(positions) for positions, _ in sampled]
        # Whole windows need no bias, and so get the fastest kernel.
        is_whole = min(counts) == POSITIONS
        length = POSITIONS if is_whole else aligned(max(counts))
        # The sound goes first, since each other copy waits for the GPU.
        power = self._mel(sounds, 2 * length)
        positions = self._tensor(np.array([np.pad(each, (0, length - len(each))) for each, _ in sampled]))
        bias = self._tensor(stack_biases([each for _, each in sampled], length), self.precision)
        frames = torch.arange(2 * length, device=self._device)
        is_kept, is_sound = (
            frames < self._tensor(each)[:, None, None]
            for each in ([2 * count for count in counts], [frames_in(len(sound)) for sound in sounds])
        )
        logs = power.mT.clamp(min=1e-10).log10().masked_fill(~is_sound, -10)
        features = (logs.maximum(logs.amax((1, 2), keepdim=True) - 8) + 4) / 4
        return self._network.encode(
            features.to(self.precision), is_kept, positions, None if is_whole else bias
        )

    def _languages(self, windows: Sequence[Encoded], spans: Sequence[Spans]) -> Samples:
        """Each span gets a start token of its own, which attends only to that span and the padding."""
        encoded = pad_sequence([window.states for window in windows], batch_first=True)
        biases = stack_biases([window.bias for window in windows], encoded.shape[1])
        biases = biases.repeat(max(len(own.each) for own in spans), axis=2)
        for window, own in zip(biases, spans, strict=True):
            for row, span in zip(window[0], own.each, strict=False):
                row[: span.start] = row[span.stop : own.heard] = -np.inf
        bias = self._tensor(biases, self.precision)

        def to_sound(number: int, queries: Tensor) -> Tensor:
            return attend(queries, self._network.cross_keys(number, encoded), bias)

        starts = torch.full((len(windows), bias.shape[2]), self._vocabulary.start, device=self._device)
        decoded = self._network.decode(starts, torch.zeros_like(starts), lambda _, __, new: new[1], to_sound)
        probabilities: Samples = self._network.logits(decoded, self._language_tokens).softmax(2).cpu().numpy()
        return probabilities

    def _tensor(self, values: object, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self._device)

    def _bytes_a_second(self) -> int:
        """A layer's activations, and the frames of the spectrogram."""
        return int(13 * self._shape.d_model * self.precision.itemsize * POSITIONS // 30 + 500_000)
