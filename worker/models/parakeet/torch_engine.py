"""Parakeet on torch, the engine for CUDA and for Apple's GPU."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.models.parakeet.checkpoint import Checkpoint
from speechfleet.worker.models.parakeet.engine import Tokens
from speechfleet.worker.models.parakeet.torch_encoder import Encoder
from speechfleet.worker.models.parakeet.torch_search import GreedySearch, Transducer
from speechfleet.worker.models.parakeet.torch_tiles import TILE_FRAMES, TiledEncoder, row_length
from speechfleet.worker.models.runtime.budget import group_by_length, seconds_that_fit
from speechfleet.worker.models.runtime.torch_layers import TorchWeights, capability, inference

#: The seconds of audio in a batch on a CPU or Apple's GPU, which use the host's memory.
_HOST_BATCH_SECONDS = 160
_MAX_GPU_BATCH_SECONDS = 3840
#: The fraction of an encoder's batch that may be padding. A GPU allows more, since larger batches repay the waste.
_HOST_PADDING, _GPU_PADDING = 0.05, 0.3


class TorchEngine:
    @inference()
    def __init__(self, checkpoint: Checkpoint, device: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self._checkpoint = checkpoint
        self._device = torch.device(device)
        is_gpu = self._device.type == "cuda"
        # The encoder runs in bfloat16 where the GPU has it, since its activations overflow float16. The prediction and
        # joint networks are cheap, so they stay in float32.
        self.precision = torch.bfloat16 if capability(self._device) >= 8 else torch.float32
        float32_weights = TorchWeights(checkpoint, self._device, torch.float32)
        self.encoder = TiledEncoder(
            Encoder(checkpoint, float32_weights, self.precision),
            checkpoint.shape,
            self.precision,
            self._device,
        )
        self._transducer = Transducer(float32_weights, checkpoint.shape)
        self._padding = _GPU_PADDING if is_gpu else _HOST_PADDING
        self.batch_seconds = _HOST_BATCH_SECONDS
        if is_gpu:
            self.batch_seconds = seconds_that_fit(device, self._bytes_per_second(), _MAX_GPU_BATCH_SECONDS)
        max_frames = math.ceil(1.1 * self.batch_seconds / checkpoint.frame_seconds)
        self.greedy = GreedySearch(self._transducer, checkpoint.shape, max_frames, self._device)
        if self.greedy.graphs.is_on:
            noise = np.random.default_rng(0).normal(0, 0.1, 4 * RATE).astype(np.float32)
            self.encoder.verify_graphs(noise)
            self.greedy.verify_graphs(*self.encode([noise]))

    @inference()
    def encode(self, windows: Sequence[Samples]) -> list[Tensor]:
        encoded = {}
        frames = [self._checkpoint.frames_in(len(window)) for window in windows]
        lengths = list(map(row_length, frames)) if self.encoder.graphs.is_on else frames
        max_frames = min(TILE_FRAMES[-1], round(self.batch_seconds / self._checkpoint.frame_seconds))
        for group in group_by_length(lengths, max_frames, self._padding):
            for index, rows in zip(group, self.encoder([windows[index] for index in group]), strict=True):
                encoded[index] = rows[: frames[index]]
        return [encoded[index] for index in range(len(windows))]

    @inference()
    def search(self, windows: Sequence[Tensor]) -> list[Tokens]:
        return self.greedy(windows)

    @inference()
    def decode_step(
        self, frames: Sequence[Tensor], tokens: Sequence[int], states: Samples
    ) -> tuple[Samples, Samples]:
        given = (torch.tensor(each, device=self._device) for each in (tokens, states))
        logits, after = self._transducer(torch.stack(list(frames)), *given)
        return logits.cpu().numpy(), after.cpu().numpy()

    def _bytes_per_second(self) -> int:
        """The GPU memory for a second of audio: three copies of the largest tensor, the first convolution's output."""
        shape = self._checkpoint.shape.encoder
        frames = RATE // self._checkpoint.features.hop_length
        values = (
            shape.subsampling_conv_channels * frames * shape.num_mel_bins // shape.subsampling_conv_stride**2
        )
        return int(3 * values * self.precision.itemsize)
