"""The power spectrum and the greedy search in NumPy, for the engines whose arrays the host can read cheaply."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.parakeet.checkpoint import Checkpoint
from speechfleet.worker.models.parakeet.engine import EmittedToken, Tokens, pack_tokens

#: The spectrum is computed this many frames at a time, so that it stays in the CPU's cache.
_SPECTRUM_FRAMES = 256


class HostSearchEngine(ABC):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._shape = checkpoint.shape
        self._taper = checkpoint.taper()

    @abstractmethod
    def _predict(self, tokens: ArrayLike, states: Samples) -> tuple[Samples, Samples]:
        """Run the prediction network.

        Returns the LSTM's states after `tokens`, and its output for the joint network.
        """

    @abstractmethod
    def _join(self, sums: Samples) -> Samples:
        """Run the joint network on encoder frames plus predictions. Returns token logits, then duration logits."""

    def search(self, windows: Sequence[Samples]) -> list[Tokens]:
        shape = self._shape
        found = [list[EmittedToken]() for _ in windows]
        frames = np.concatenate(windows)
        lengths = np.array([len(window) for window in windows])
        starts = np.cumsum(lengths) - lengths
        durations = np.array(shape.durations)
        # The next four arrays have an entry for each unfinished window. `at` and `ends` are indices into `frames`.
        rows = np.arange(len(windows))
        at = starts
        ends = starts + lengths
        symbols = np.zeros_like(lengths)
        blanks = [shape.blank_token_id] * len(rows)
        zeros = np.zeros((len(rows), shape.state_size), np.float32)
        states, predicted = self._predict(blanks, zeros)
        while len(rows):
            logits = self._join(frames[at] + predicted)
            scores = logits[:, : shape.vocab_size]
            tokens = scores.argmax(axis=1)
            advances = durations[logits[:, shape.vocab_size :].argmax(axis=1)]
            is_blank = tokens == shape.blank_token_id
            (emitted,) = (~is_blank).nonzero()
            if len(emitted):
                scores = scores[emitted]
                probabilities = 1 / np.exp(scores - scores.max(axis=1, keepdims=True)).sum(axis=1)
                columns = (each[emitted].tolist() for each in (rows, tokens, at - starts[rows], advances))
                for row, *token in zip(*columns, probabilities.tolist(), strict=True):
                    found[row].append(EmittedToken(*token))
                states[emitted], predicted[emitted] = self._predict(tokens[emitted], states[emitted])
            symbols += 1
            # Advance at least one frame after a blank, or after too many tokens at one frame, so that the search ends.
            advances = np.maximum(advances, is_blank | (symbols >= shape.max_symbols_per_step))
            at = at + advances
            symbols = symbols * (advances == 0)
            is_unfinished = at < ends
            if not is_unfinished.all():
                rows, at, ends, symbols, states, predicted = (
                    each[is_unfinished] for each in (rows, at, ends, symbols, states, predicted)
                )
        return list(map(pack_tokens, found))

    def decode_step(
        self, frames: Sequence[Samples], tokens: Sequence[int], states: Samples
    ) -> tuple[Samples, Samples]:
        after, predicted = self._predict(tokens, states)
        return self._join(np.array(frames) + predicted), after

    def _power(self, samples: Samples) -> Samples:
        """The power spectrum as [frames, frequencies], divided by the square of the FFT's length."""
        shape = self._checkpoint.features
        padded = np.zeros(len(samples) + shape.n_fft, np.float32)
        inside = padded[shape.n_fft // 2 :][: len(samples)]
        np.multiply(samples[:-1], -(shape.preemphasis or 0), out=inside[1:])
        inside += samples
        frames = np.lib.stride_tricks.sliding_window_view(padded, shape.n_fft)[:: shape.hop_length]
        power = np.empty((len(samples) // shape.hop_length, shape.n_fft // 2 + 1), np.float32)
        for start in range(0, len(power), _SPECTRUM_FRAMES):
            chunk = power[start : start + _SPECTRUM_FRAMES]
            spectrum = np.fft.rfft(frames[start : start + len(chunk)] * self._taper, norm="forward")
            squares = np.square(spectrum.view(np.float32))
            np.add(squares[:, ::2], squares[:, 1::2], out=chunk)
        return power
