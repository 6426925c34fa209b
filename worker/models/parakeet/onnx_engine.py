"""Parakeet on the CPU, in int8 on ONNX Runtime."""

import itertools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.models.parakeet.checkpoint import Checkpoint
from speechfleet.worker.models.parakeet.host_search import HostSearchEngine
from speechfleet.worker.models.parakeet.vocabulary import Vocabulary
from speechfleet.worker.models.runtime.budget import group_by_length
from speechfleet.worker.models.runtime.conversions import converted
from speechfleet.worker.models.runtime.int8 import weight_limit
from speechfleet.worker.models.runtime.onnx_sessions import SharedSession, open_own_session

#: Raise this when the graphs change, so that cached conversions are made again.
_GRAPH_VERSION = 1
#: A batch has this many seconds of audio for each thread, counting up to eight threads.
_BATCH_SECONDS_PER_THREAD = 120
#: Short windows are encoded together up to this many frames, so that the weights are read once for them all.
_GROUP_FRAMES = 400
_MAX_PADDING_FRACTION = 0.03
#: The subsampling runs in chunks of about this many activations, so that they stay in the CPU's cache.
_SUBSAMPLING_VALUES = 2**20


class OnnxEngine(HostSearchEngine):
    def __init__(
        self, checkpoint: Checkpoint, vocabulary: Vocabulary, cache: Path, threads: int, window_seconds: float
    ) -> None:
        super().__init__(checkpoint, vocabulary)
        limit = weight_limit(checkpoint.folder, cache)
        max_frames = checkpoint.frames_in(round((window_seconds + 1) * RATE))

        def convert(folder: Path) -> None:
            from speechfleet.worker.models.parakeet import onnx_graphs

            onnx_graphs.write_features(checkpoint, folder / "features.onnx")
            onnx_graphs.write_subsampling(checkpoint, folder / "subsampling.onnx")
            onnx_graphs.write_encoder(checkpoint, limit, max_frames, folder / "encoder.onnx")
            onnx_graphs.write_predictor(checkpoint, limit, folder / "predictor.onnx")
            onnx_graphs.write_joint(checkpoint, limit, folder / "joint.onnx")
            checkpoint.close()

        folder = converted(checkpoint.folder, cache, f"onnx{_GRAPH_VERSION}-{limit}-{max_frames}", convert)
        self._features = open_own_session(folder / "features.onnx", 1)
        self._subsampling = open_own_session(folder / "subsampling.onnx", 1, has_convolutions=True)
        self._encoder = SharedSession(
            open_own_session(folder / "encoder.onnx", threads, has_convolutions=True, spins=False)
        )
        self._predictor = open_own_session(folder / "predictor.onnx", min(4, threads), spins=False)
        self._joint = open_own_session(folder / "joint.onnx", min(4, threads), spins=False)
        self._threads = threads
        self.batch_seconds = min(8, threads) * _BATCH_SECONDS_PER_THREAD

    def encode(self, windows: Sequence[Samples]) -> list[Samples]:
        # Each core encodes a group of windows of its own, which is faster than all cores sharing each group. The
        # largest groups go first, so that the cores finish together.
        with ThreadPoolExecutor(self._threads) as pool:
            frames = list(pool.map(self._subsample, windows))
            lengths = list(map(len, frames))
            max_frames = min(_GROUP_FRAMES, sum(lengths) // self._threads)
            groups = list(group_by_length(lengths, max_frames, _MAX_PADDING_FRACTION))
            groups.sort(key=lambda group: -len(group) * lengths[group[0]])
            results = pool.map(self._encode, ([frames[index] for index in group] for group in groups))
            encoded = dict(zip(itertools.chain(*groups), itertools.chain(*results), strict=True))
        return [encoded[index] for index in range(len(windows))]

    def _predict(self, tokens: ArrayLike, states: Samples) -> tuple[Samples, Samples]:
        after, predicted = self._predictor.run(None, {"tokens": np.asarray(tokens), "state": states})
        return after, predicted

    def _join(self, sums: Samples) -> Samples:
        logits: Samples = self._joint.run(None, {"sum": sums})[0]
        return logits

    def _encode(self, group: Sequence[Samples]) -> list[Samples]:
        """Encode a group of windows, of which the first is the longest."""
        frames = np.zeros((len(group), *group[0].shape), np.float32)
        mask = np.zeros(frames.shape[:2], np.int32)
        for row, window in enumerate(group):
            frames[row, : len(window)] = window
            mask[row, : len(window)] = 1
        (encoded,) = self._encoder.run({"frames": frames, "mask": mask})
        return [
            rows[: len(window)] for rows, window in zip(np.split(encoded, len(group)), group, strict=True)
        ]

    def _subsample(self, samples: Samples) -> Samples:
        shape = self._shape.encoder
        (features,) = self._features.run(None, {"power": self._power(samples)})
        stride = shape.stride
        # Chunks overlap by the convolutions' reach on each side, so that the result is the same as without chunks.
        reach = shape.subsampling_conv_kernel_size // 2
        frame_values = shape.subsampling_conv_channels * shape.num_mel_bins * stride
        chunk_frames = max(16, 4 * _SUBSAMPLING_VALUES // frame_values)
        chunks = []
        for start in range(0, math.ceil(len(features) / stride), chunk_frames):
            first = max(0, start - reach)
            chunk = features[first * stride : (start + chunk_frames + reach) * stride]
            (subsampled,) = self._subsampling.run(None, {"features": chunk[None, None]})
            chunks.append(subsampled[start - first :][:chunk_frames])
        return np.concatenate(chunks)
