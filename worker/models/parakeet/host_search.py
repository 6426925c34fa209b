"""For an engine whose arrays the host can read at each move: the spectrum, and the greedy search."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.parakeet.checkpoint import Checkpoint
from speechfleet.worker.models.parakeet.engine import Token, Tokens, pack_tokens

#: The spectrum goes in runs that stay in the processor's cache.
_SPECTRUM_FRAMES = 256


class HostSearchEngine(ABC):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._shape, self._taper = checkpoint, checkpoint.shape, checkpoint.taper()

    @abstractmethod
    def _predict(self, tokens: ArrayLike, states: Samples) -> tuple[Samples, Samples]:
        """The LSTM's states after these tokens, and what the joint network adds to a frame."""

    @abstractmethod
    def _join(self, sums: Samples) -> Samples:
        """The logits of the tokens, and then of the durations."""

    def search(self, windows: Sequence[Samples]) -> list[Tokens]:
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
            logits = self._join(frames[at] + predicted)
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
        return list(map(pack_tokens, found))

    def step(
        self, frames: Sequence[Samples], tokens: Sequence[int], states: Samples
    ) -> tuple[Samples, Samples]:
        after, predicted = self._predict(tokens, states)
        return self._join(np.array(frames) + predicted), after

    def _power(self, samples: Samples) -> Samples:
        """Frames by frequencies, divided by the square of the transform's length."""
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
