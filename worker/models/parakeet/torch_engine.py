"""Parakeet on torch, the engine for CUDA and for Apple's GPU."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from speechfleet.contract.kinds import ParakeetSettings
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.models.base import LoadContext
from speechfleet.worker.models.parakeet.checkpoint import Checkpoint
from speechfleet.worker.models.parakeet.engine import Favouring, Tokens
from speechfleet.worker.models.parakeet.torch_encoder import Encoder
from speechfleet.worker.models.parakeet.torch_keywords import KeywordSearch
from speechfleet.worker.models.parakeet.torch_search import PRIORITY, Frames, GreedySearch
from speechfleet.worker.models.parakeet.torch_tiles import TILE_FRAMES, TiledEncoder, row_length
from speechfleet.worker.models.parakeet.torch_transducer import Transducer
from speechfleet.worker.models.parakeet.vocabulary import Vocabulary
from speechfleet.worker.models.runtime.budget import group_by_length, seconds_that_fit
from speechfleet.worker.models.runtime.compiled import Compiling
from speechfleet.worker.models.runtime.cuda_streams import after_queued_work
from speechfleet.worker.models.runtime.torch_layers import TorchWeights, capability, inference

#: The seconds of audio in a batch on a CPU or Apple's GPU, which use the host's memory.
_HOST_BATCH_SECONDS = 160
_MAX_GPU_BATCH_SECONDS = 3840
#: The fraction of an encoder's batch that may be padding. A GPU allows more, since larger batches repay the waste.
_HOST_PADDING, _GPU_PADDING = 0.05, 0.3


class TorchEngine:
    @inference()
    def __init__(
        self, checkpoint: Checkpoint, vocabulary: Vocabulary, settings: ParakeetSettings, context: LoadContext
    ) -> None:
        torch.set_num_threads(context.threads)
        self._checkpoint, self._vocabulary = checkpoint, vocabulary
        self._device = torch.device(context.device)
        is_gpu = self._device.type == "cuda"
        self._compiling = Compiling.of(settings.compile, context)
        precision = _best_precision(self._device) if settings.precision == "auto" else settings.precision
        # The encoder's activations overflow float16. The search's are small, and its logits need the finer steps.
        self.precision = torch.float32 if precision == "float32" else torch.bfloat16
        search_precision = torch.float32 if precision == "float32" else torch.float16
        float32_weights = TorchWeights(checkpoint, self._device, torch.float32)
        has_float8 = precision == "float8" and self._compiling is not None
        encoder = Encoder(checkpoint, float32_weights, self.precision, self._compiling, has_float8=has_float8)
        self.encoder = TiledEncoder(encoder, checkpoint.shape, self.precision, self._device)
        search_weights = TorchWeights(checkpoint, self._device, search_precision)
        self.transducer = Transducer(search_weights, float32_weights, checkpoint.shape)
        self._search_stream = torch.cuda.Stream(self._device, PRIORITY) if is_gpu else None
        self._padding = _GPU_PADDING if is_gpu else _HOST_PADDING
        self.batch_seconds = _HOST_BATCH_SECONDS
        if is_gpu:
            self.batch_seconds = seconds_that_fit(
                context.device, self._bytes_per_second(), _MAX_GPU_BATCH_SECONDS
            )
        max_frames = math.ceil(1.1 * self.batch_seconds / checkpoint.frame_seconds)
        self._frames = Frames(self.transducer, max_frames)
        self.greedy = GreedySearch(self.transducer, self._frames, self._compiling)
        #: Few jobs have keywords, so only a load that is meant to compile everything opens their search.
        self.favouring = self._open_keyword_search() if context.awaits_compiling else None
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
        return [each for group in self._frames.groups(windows) for each in self.greedy(windows[group])]

    @inference()
    def search_keywords(self, windows: Sequence[Tensor], favourings: Sequence[Favouring]) -> list[Tokens]:
        if self.favouring is None:
            self.favouring = self._open_keyword_search()
        groups = self._frames.groups(windows)
        return [each for group in groups for each in self.favouring(windows[group], favourings[group])]

    def search_context(self) -> AbstractContextManager[None]:
        return after_queued_work(self._search_stream) if self._search_stream else nullcontext()

    def _open_keyword_search(self) -> KeywordSearch:
        return KeywordSearch(self.transducer, self._frames, self._vocabulary, self._compiling)

    def _bytes_per_second(self) -> int:
        """The GPU memory for a second of audio: three copies of the largest tensor, the first convolution's output."""
        shape = self._checkpoint.shape.encoder
        frames = RATE // self._checkpoint.features.hop_length
        values = (
            shape.subsampling_conv_channels * frames * shape.num_mel_bins // shape.subsampling_conv_stride**2
        )
        return int(3 * values * self.precision.itemsize)


def _best_precision(device: torch.device) -> str:
    if capability(device) >= 9:
        return "float8"
    return "bfloat16" if capability(device) >= 8 else "float32"
