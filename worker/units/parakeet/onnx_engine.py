"""Parakeet on the CPU, in int8 on ONNX Runtime."""

import itertools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.devices.onnx_sessions import SharedSession, open_own_session
from speechfleet.worker.units.budget import like_lengths
from speechfleet.worker.units.conversions import converted
from speechfleet.worker.units.int8 import weight_limit
from speechfleet.worker.units.parakeet.checkpoint import Checkpoint
from speechfleet.worker.units.parakeet.engine import Token

#: Raise this when the graphs change, so that cached conversions are made again.
_GRAPH_VERSION = 1
#: The audio in a batch, for each of up to eight threads.
_THREAD_SECONDS = 120
#: Short windows are encoded together up to this many frames, so that the weights are read once for them all.
_GROUP_FRAMES, _GROUP_PADDING = 400, 0.03
#: The spectrum and the subsampling go in runs that stay in the processor's cache.
_SPECTRUM_FRAMES, _SUBSAMPLING_VALUES = 256, 2**20


class OnnxEngine:
    def __init__(self, checkpoint: Checkpoint, cache: Path, threads: int, window_seconds: float) -> None:
        limit = weight_limit(checkpoint.folder, cache)
        most_frames = checkpoint.frames_in(round((window_seconds + 1) * RATE))

        def convert(folder: Path) -> None:
            from speechfleet.worker.units.parakeet import onnx_graphs

            onnx_graphs.write_features(checkpoint, folder / "features.onnx")
            onnx_graphs.write_subsampling(checkpoint, folder / "subsampling.onnx")
            onnx_graphs.write_encoder(checkpoint, limit, most_frames, folder / "encoder.onnx")
            onnx_graphs.write_predictor(checkpoint, limit, folder / "predictor.onnx")
            onnx_graphs.write_joint(checkpoint, limit, folder / "joint.onnx")

        folder = converted(checkpoint.folder, cache, f"onnx{_GRAPH_VERSION}-{limit}-{most_frames}", convert)
        self._checkpoint, self._shape, self._taper = checkpoint, checkpoint.shape, checkpoint.taper()
        self._features = open_own_session(folder / "features.onnx", 1)
        self._subsampling = open_own_session(folder / "subsampling.onnx", 1, has_convolutions=True)
        self._encoder = SharedSession(
            open_own_session(folder / "encoder.onnx", threads, has_convolutions=True, spins=False)
        )
        self._predictor = open_own_session(folder / "predictor.onnx", min(4, threads), spins=False)
        self._joint = open_own_session(folder / "joint.onnx", min(4, threads), spins=False)
        self._threads = threads
        self.batch_seconds = min(8, threads) * _THREAD_SECONDS

    def encode(self, windows: Sequence[Samples]) -> list[Samples]:
        # A group for each core is faster than all cores on one, and the largest go first so that all end together.
        with ThreadPoolExecutor(self._threads) as pool:
            frames = list(pool.map(self._subsample, windows))
            lengths = list(map(len, frames))
            room = min(_GROUP_FRAMES, sum(lengths) // self._threads)
            groups = sorted(
                like_lengths(lengths, room, _GROUP_PADDING), key=lambda each: -len(each) * lengths[each[0]]
            )
            results = pool.map(self._encode, ([frames[index] for index in group] for group in groups))
            encoded = dict(zip(itertools.chain(*groups), itertools.chain(*results), strict=True))
        return [encoded[index] for index in range(len(windows))]

    def search(self, windows: Sequence[Samples]) -> list[list[Token]]:
        shape, found = self._shape, [list[Token]() for _ in windows]
        frames, lengths = np.concatenate(windows), np.array([len(window) for window in windows])
        durations, starts = np.array(shape.durations), np.cumsum(lengths) - lengths
        # These have a place for each window that is not finished. `at` counts in all windows' frames.
        rows, at, ends, symbols = np.arange(len(windows)), starts, starts + lengths, np.zeros_like(lengths)
        blanks, zeros = (
            [shape.blank_token_id] * len(rows),
            np.zeros((len(rows), shape.state_size), np.float32),
        )
        states, predicted = self._predict(blanks, zeros)
        while len(rows):
            (logits,) = self._joint.run(None, {"sum": frames[at] + predicted})
            scores = logits[:, : shape.vocab_size]
            tokens, moves = scores.argmax(axis=1), durations[logits[:, shape.vocab_size :].argmax(axis=1)]
            is_blank = tokens == shape.blank_token_id
            if len(written := (~is_blank).nonzero()[0]):
                scores = scores[written]
                probabilities = 1 / np.exp(scores - scores.max(axis=1, keepdims=True)).sum(axis=1)
                columns = (each[written].tolist() for each in (rows, tokens, at - starts[rows], moves))
                for row, *token in zip(*columns, probabilities.tolist(), strict=True):
                    found[row].append(Token(*token))
                states[written], predicted[written] = self._predict(tokens[written], states[written])
            symbols += 1
            moves = np.maximum(moves, is_blank | (symbols >= shape.max_symbols_per_step))
            at, symbols = at + moves, symbols * (moves == 0)
            if not (goes_on := at < ends).all():
                rows, at, ends, symbols, states, predicted = (
                    each[goes_on] for each in (rows, at, ends, symbols, states, predicted)
                )
        return found

    def step(
        self, frames: Sequence[Samples], tokens: Sequence[int], states: Samples
    ) -> tuple[Samples, Samples]:
        after, predicted = self._predict(tokens, states)
        return self._joint.run(None, {"sum": np.array(frames) + predicted})[0], after

    def _predict(self, tokens: ArrayLike, states: Samples) -> tuple[Samples, Samples]:
        after, predicted = self._predictor.run(None, {"tokens": np.asarray(tokens), "state": states})
        return after, predicted

    def _encode(self, group: Sequence[Samples]) -> list[Samples]:
        """Encode a group of windows, of which the first is the longest."""
        frames = np.zeros((len(group), *group[0].shape), np.float32)
        mask = np.zeros(frames.shape[:2], np.int32)
        for row, own in enumerate(group):
            frames[row, : len(own)], mask[row, : len(own)] = own, 1
        (encoded,) = self._encoder.run({"frames": frames, "mask": mask})
        return [rows[: len(own)] for rows, own in zip(np.split(encoded, len(group)), group, strict=True)]

    def _subsample(self, samples: Samples) -> Samples:
        shape = self._shape.encoder
        (features,) = self._features.run(None, {"power": self._power(samples)})
        # Each run also takes the frames on either side that its convolutions reach.
        stride, reach = shape.stride, shape.subsampling_conv_kernel_size // 2
        step = max(
            16, 4 * _SUBSAMPLING_VALUES // (shape.subsampling_conv_channels * shape.num_mel_bins * stride)
        )
        runs = []
        for start in range(0, math.ceil(len(features) / stride), step):
            first = max(0, start - reach)
            run = features[first * stride : (start + step + reach) * stride]
            runs.append(self._subsampling.run(None, {"features": run[None, None]})[0][start - first :][:step])
        return np.concatenate(runs)

    def _power(self, samples: Samples) -> Samples:
        shape = self._checkpoint.features
        sound = np.zeros(len(samples) + shape.n_fft, np.float32)
        inside = sound[shape.n_fft // 2 :][: len(samples)]
        np.multiply(samples[:-1], -(shape.preemphasis or 0), out=inside[1:])
        inside += samples
        frames = np.lib.stride_tricks.sliding_window_view(sound, shape.n_fft)[:: shape.hop_length]
        power = np.empty((len(samples) // shape.hop_length, shape.n_fft // 2 + 1), np.float32)
        for start in range(0, len(power), _SPECTRUM_FRAMES):
            run = power[start : start + _SPECTRUM_FRAMES]
            squares = np.square(
                np.fft.rfft(frames[start : start + len(run)] * self._taper, norm="forward").view(np.float32)
            )
            np.add(squares[:, ::2], squares[:, 1::2], out=run)
        return power
