"""Parakeet's keyword search on torch. Like the greedy one, it stays on the device, in tensors at fixed addresses."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from speechfleet.worker.models.parakeet import keywords
from speechfleet.worker.models.parakeet.engine import Favouring, Tokens
from speechfleet.worker.models.parakeet.keyword_trie import LAST_KEY, Trie, keyword_trie, merge_tries
from speechfleet.worker.models.parakeet.keywords import MAX_FORKS, MAX_PATHS, Choices, Paths, Problem, Step
from speechfleet.worker.models.parakeet.torch_search import PRIORITY, ROW_BUCKETS, STEPS_PER_CHECK, Frames
from speechfleet.worker.models.parakeet.torch_transducer import Transducer
from speechfleet.worker.models.parakeet.vocabulary import Vocabulary
from speechfleet.worker.models.runtime.compiled import Compiled, Compiling
from speechfleet.worker.models.runtime.cuda_graphs import CudaGraphs

#: The device has room for a trie with this many edges, as of some thousand keywords, until a larger one comes.
_FIRST_TRIE_ROOM = 2**17


class KeywordSearch:
    def __init__(
        self, transducer: Transducer, frames: Frames, vocabulary: Vocabulary, compiling: Compiling | None
    ) -> None:
        self._transducer, self._frames, self._vocabulary = transducer, frames, vocabulary
        self._device = frames.values.device
        self.graphs = CudaGraphs(self._device, "Parakeet's keyword search", PRIORITY)
        rows = ROW_BUCKETS[-1]
        self._forks = min(MAX_FORKS, transducer.shape.vocab_size)
        self._problem, self._paths = self._new_search(rows, _FIRST_TRIE_ROOM)
        self._states = transducer.zeros(rows, MAX_PATHS, transducer.shape.state_size)
        self._bans = torch.zeros(rows, transducer.shape.vocab_size, dtype=torch.bool, device=self._device)
        #: The latest `STEPS_PER_CHECK` of each path's `Step`s.
        self._steps = torch.zeros(STEPS_PER_CHECK, rows, MAX_PATHS, len(Step._fields), device=self._device)
        # The networks are left out of the build. Their rounding would reorder paths, and so fail its check.
        self.advance = Compiled(keywords.advance, self._examples, compiling, variant=transducer.shape)
        self._is_verified = False

    def __call__(self, windows: Sequence[Tensor], favourings: Sequence[Favouring]) -> list[Tokens]:
        """Search one of `Frames.groups`."""
        if self.advance.adopt():
            self.graphs.clear()
        rows = self.graphs.bucket(len(windows), ROW_BUCKETS)
        if not self._is_verified:
            outputs = (self._paths.frame, self._paths.last_token, self._states)
            self.graphs.verify(self.decode_steps, [rows], lambda: self._start(windows, favourings), outputs)
            self._is_verified = True
        starts = self._start(windows, favourings)
        history: list[Tensor] = []
        while not history or keywords.moving(self._paths, self._problem.ends).any():
            self.graphs.run(self.decode_steps, rows)
            history.append(self._steps[:, : len(windows)].clone())
        best = keywords.best_paths(self._problem, self._paths)[: len(windows)].cpu().numpy()
        steps = torch.cat(history).cpu().numpy()
        return keywords.trace_back(steps, best, starts[: len(windows)], self._problem.blank)

    def decode_steps(self, rows: int) -> None:
        """Advance the first `rows` by `STEPS_PER_CHECK` decode steps, without waiting for the GPU."""
        problem = self._problem._replace(roots=self._problem.roots[:rows], ends=self._problem.ends[:rows])
        paths, states = Paths(*(each[:rows] for each in self._paths)), self._states[:rows]
        windows = torch.arange(rows, device=self._device)[:, None]
        for number in range(STEPS_PER_CHECK):
            choices, after = self._choices(paths, states)
            paths, step = self.advance(problem, paths, choices)
            is_blank = (step.token == problem.blank)[..., None]
            states = states[windows, step.parent].where(is_blank, after[windows, step.parent])
            self._steps[number, :rows] = torch.stack(list(step), dim=2)
        for kept, new in zip((*self._paths, self._states), (*paths, states), strict=True):
            kept[:rows] = new

    def _choices(self, paths: Paths, states: Tensor) -> tuple[Choices, Tensor]:
        """Run the networks for every path. Returns its choices, and the LSTM's state after its last token."""
        flat = self._transducer(
            self._frames.values, paths.frame.flatten(), paths.last_token.flatten(), states.flatten(0, 1)
        )
        logits, durations, after = (each.unflatten(0, (-1, MAX_PATHS)) for each in flat)
        log_probabilities = logits.masked_fill(self._bans[: len(states), None], -math.inf).log_softmax(dim=2)
        best = log_probabilities.topk(self._forks, dim=2)
        return Choices(best.indices, best.values, durations), after

    def _start(self, windows: Sequence[Tensor], favourings: Sequence[Favouring]) -> NDArray[np.int64]:
        """Load the windows with their keywords, and reset the search. Returns each row's first frame."""
        starts, ends = self._frames.load(windows)
        trie, roots = merge_tries([each.trie for each in favourings])
        if (size := max(map(len, trie))) > len(self._problem.trie.keys):
            self._problem = self._problem._replace(trie=self._new_trie(2 * size))
            self.graphs.clear()
        _load_trie(self._problem, trie, roots)
        _load(
            [self._problem.ends, *self._paths],
            [ends, *keywords.first_paths(starts, self._problem.blank, MAX_PATHS)],
        )
        self._states.zero_()
        self._bans.zero_()
        for row, each in enumerate(favourings):
            if each.banned is not None:
                self._bans[row] = torch.from_numpy(each.banned)
        return starts

    def _new_search(self, rows: int, trie_room: int) -> tuple[Problem, Paths]:
        shape = self._transducer.shape
        zeros = np.zeros(rows, np.int64)
        problem = Problem(
            self._new_trie(trie_room),
            roots=self._tensor(zeros),
            ends=self._tensor(zeros),
            continues_word=self._tensor(self._vocabulary.continues_word),
            blank=shape.blank_token_id,
            max_symbols=shape.max_symbols_per_step,
        )
        return problem, Paths(
            *map(self._tensor, keywords.first_paths(zeros, shape.blank_token_id, MAX_PATHS))
        )

    def _new_trie(self, room: int) -> Trie:
        keys, targets = (torch.zeros(room, dtype=torch.long, device=self._device) for _ in range(2))
        bonuses, rewards = (torch.zeros(room, device=self._device) for _ in range(2))
        return Trie(keys, targets, bonuses, rewards)

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.tensor(array, device=self._device)

    def _examples(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Beams that are a few decode steps into random choices, with many tokens as keywords."""
        texts = self._vocabulary.texts
        trie = keyword_trie(
            self._vocabulary.tokens_by_text, [text.strip() for text in texts[::2] if text[:1] == " "]
        )
        random = np.random.default_rng(0)

        def choices(rows: int) -> Choices:
            size = rows, MAX_PATHS, self._forks
            log_probabilities = -random.random(size, np.float32).cumsum(axis=2)
            arrays = (
                random.integers(len(texts), size=size),
                log_probabilities,
                random.integers(3, size=size[:2]),
            )
            return Choices(*map(self._tensor, arrays))

        def arguments(rows: int, spare_room: int) -> tuple[Any, ...]:
            problem, paths = self._new_search(rows, max(map(len, trie)) + spare_room)
            _load_trie(problem, *merge_tries([trie] * rows))
            problem.ends.fill_(100)
            for _ in range(3):
                paths, _ = keywords.advance(problem, paths, choices(rows))
            return problem, paths, choices(rows)

        return arguments(130, _FIRST_TRIE_ROOM), arguments(100, 0)


def _load_trie(problem: Problem, trie: Trie, roots: NDArray[np.int64]) -> None:
    problem.trie.keys.fill_(LAST_KEY)
    _load([*problem.trie, problem.roots], [*trie, roots])


def _load(tensors: Sequence[Tensor], arrays: Sequence[NDArray[Any]]) -> None:
    """Copy each array to the start of its tensor."""
    for tensor, array in zip(tensors, arrays, strict=True):
        tensor[: len(array)] = torch.from_numpy(array)
