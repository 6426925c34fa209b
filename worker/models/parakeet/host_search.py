"""The power spectrum and the searches in NumPy, for the engines whose arrays the host can read cheaply."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from numpy.typing import ArrayLike, NDArray

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.parakeet import keywords
from speechfleet.worker.models.parakeet.checkpoint import Checkpoint
from speechfleet.worker.models.parakeet.engine import EmittedToken, Favouring, Tokens, pack_tokens
from speechfleet.worker.models.parakeet.keyword_trie import merge_tries
from speechfleet.worker.models.parakeet.keywords import MAX_FORKS, Choices, Paths, Problem
from speechfleet.worker.models.parakeet.vocabulary import Vocabulary

#: The spectrum is computed this many frames at a time, so that it stays in the CPU's cache.
_SPECTRUM_FRAMES = 256


class HostSearchEngine(ABC):
    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
        self._checkpoint = checkpoint
        self._shape = checkpoint.shape
        self._continues_word = vocabulary.continues_word
        self._durations = np.array(self._shape.durations)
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
            advances = self._durations[logits[:, shape.vocab_size :].argmax(axis=1)]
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

    def search_keywords(self, windows: Sequence[Samples], favourings: Sequence[Favouring]) -> list[Tokens]:
        """Only the moving paths run the networks, and the arrays are no larger than the fullest beam needs."""
        shape = self._shape
        frames = np.concatenate(windows)
        ends = np.cumsum(list(map(len, windows)))
        starts = np.append(0, ends[:-1])
        trie, roots = merge_tries([each.trie for each in favourings])
        problem = Problem(
            trie, roots, ends, self._continues_word, shape.blank_token_id, shape.max_symbols_per_step
        )
        allowed = np.zeros(shape.vocab_size, np.bool_)
        bans = np.array([allowed if each.banned is None else each.banned for each in favourings])
        paths = keywords.first_paths(starts, shape.blank_token_id, 1)
        zeros = np.zeros((len(windows), shape.state_size), np.float32)
        states, predicted = (each[:, None] for each in self._predict(paths.last_token[:, 0], zeros))
        rows = np.arange(len(windows))[:, None]
        steps = []
        while (moves := keywords.moving(paths, ends)).any():
            logits = self._join(frames[paths.frame[moves]] + predicted[moves])
            owners = moves.nonzero()[0]
            choices = self._choices(logits, bans[owners], trie.bonuses[roots[owners]])
            # Each waiting path gets some other path's choices, which are ignored.
            spread = moves.cumsum().reshape(moves.shape) - 1
            paths, step = keywords.advance(problem, paths, Choices(*(each[spread] for each in choices)))
            is_used = paths.score != -np.inf
            count = is_used.sum(axis=1).max()
            paths = Paths(*(each[:, :count] for each in paths))
            states, predicted = (each[rows, step.parent[:, :count]] for each in (states, predicted))
            emits = (is_used & (step.token != shape.blank_token_id))[:, :count]
            if emits.any():
                states[emits], predicted[emits] = self._predict(paths.last_token[emits], states[emits])
            steps.append(np.stack(step, axis=2, dtype=np.float32))
        return keywords.trace_back(steps, keywords.best_paths(problem, paths), starts, shape.blank_token_id)

    def search_context(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _choices(self, logits: Samples, bans: NDArray[np.bool_], max_bonuses: Samples) -> Choices:
        """The choices for each row of logits, as far as any row has tokens that a bonus could make its best."""
        shape = self._shape
        scores = np.where(bans, -np.inf, logits[:, : shape.vocab_size])
        scores -= scores.max(axis=1, keepdims=True)
        count = np.count_nonzero(scores > -max_bonuses[:, None], axis=1).max().clip(1, MAX_FORKS)
        rows = np.arange(len(scores))[:, None]
        tokens = scores.argpartition(-count)[:, -count:]
        tokens = tokens[rows, np.argsort(-scores[rows, tokens])]
        log_probabilities = scores[rows, tokens] - np.log(np.exp(scores).sum(axis=1, keepdims=True))
        return Choices(
            tokens, log_probabilities, self._durations[logits[:, shape.vocab_size :].argmax(axis=1)]
        )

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
