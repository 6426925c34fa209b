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


def keyword_step(
    transducer: Transducer, frames: Tensor, problem: Problem, bans: Tensor, paths: Paths, states: Tensor
) -> tuple[Paths, Tensor, Tensor]:
    """One decode step. Returns the new `paths`, their LSTM `states`, and their `Step` as one tensor."""
    flat = transducer(frames, paths.frame.flatten(), paths.last_token.flatten(), states.flatten(0, 1))
    logits, durations, after = (each.unflatten(0, (-1, MAX_PATHS)) for each in flat)
    log_probabilities = logits.masked_fill(bans[:, None], -math.inf).log_softmax(dim=2)
    best = log_probabilities.topk(min(MAX_FORKS, logits.shape[2]), dim=2)
    paths, step = keywords.advance(problem, paths, Choices(best.indices, best.values, durations))
    parents = torch.arange(len(states), device=states.device)[:, None], step.parent
    states = states[parents].where((step.token == problem.blank)[..., None], after[parents])
    return paths, states, torch.stack(list(step), dim=2)


class KeywordSearch:
    def __init__(
        self, transducer: Transducer, frames: Frames, vocabulary: Vocabulary, compiling: Compiling | None
    ) -> None:
        self._transducer, self._frames, self._vocabulary = transducer, frames, vocabulary
        self._device = frames.values.device
        self.graphs = CudaGraphs(self._device, "Parakeet's keyword search", PRIORITY)
        rows = ROW_BUCKETS[-1]
        self._problem, self._bans, self._paths, self._states = self._new_tensors(rows, _FIRST_TRIE_ROOM)
        #: The latest `STEPS_PER_CHECK` of each path's `Step`s.
        self._steps = torch.zeros(STEPS_PER_CHECK, rows, MAX_PATHS, len(Step._fields), device=self._device)
        self.step = Compiled(keyword_step, self._examples, compiling, variant=transducer.variant)
        self._is_verified = False

    def __call__(self, windows: Sequence[Tensor], favourings: Sequence[Favouring]) -> list[Tokens]:
        """Search one of `Frames.groups`."""
        if self.step.adopt():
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
        given = self._transducer, self._frames.values, problem, self._bans[:rows]
        paths, states = Paths(*(each[:rows] for each in self._paths)), self._states[:rows]
        for number in range(STEPS_PER_CHECK):
            paths, states, self._steps[number, :rows] = self.step(*given, paths, states)
        for kept, new in zip((*self._paths, self._states), (*paths, states), strict=True):
            kept[:rows] = new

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
                _load([self._bans[row]], [each.banned])
        return starts

    def _new_tensors(self, rows: int, trie_room: int) -> tuple[Problem, Tensor, Paths, Tensor]:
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
        bans = torch.zeros(rows, shape.vocab_size, dtype=torch.bool, device=self._device)
        paths = Paths(*map(self._tensor, keywords.first_paths(zeros, shape.blank_token_id, MAX_PATHS)))
        return problem, bans, paths, self._transducer.zeros(rows, MAX_PATHS, shape.state_size)

    def _new_trie(self, room: int) -> Trie:
        return Trie(*(self._tensor(np.zeros(room, each.dtype)) for each in keyword_trie({" ": []}, [])))

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.tensor(array, device=self._device)

    def _examples(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Beams that are a few decode steps into noise, with some tokens as keywords."""
        transducer, vocabulary = self._transducer, self._vocabulary
        words = [text.strip() for text in vocabulary.texts[::4] if text.startswith(" ")]
        trie = keyword_trie(vocabulary.tokens_by_text, words)

        def arguments(rows: int, count: int, spare_room: int) -> tuple[Any, ...]:
            problem, bans, paths, states = self._new_tensors(rows, max(map(len, trie)) + spare_room)
            _load_trie(problem, *merge_tries([trie] * rows))
            problem.ends.fill_(count)
            paths.frame.copy_(torch.arange(rows)[:, None])
            given = transducer, transducer.noise(count, transducer.shape.decoder_hidden_size), problem, bans
            for _ in range(3):
                paths, states, _ = keyword_step(*given, paths, states)
            return *given, paths, states

        return arguments(130, 3000, _FIRST_TRIE_ROOM), arguments(100, 300, 0)


def _load_trie(problem: Problem, trie: Trie, roots: NDArray[np.int64]) -> None:
    problem.trie.keys.fill_(LAST_KEY)
    _load([*problem.trie, problem.roots], [*trie, roots])


def _load(tensors: Sequence[Tensor], arrays: Sequence[NDArray[Any]]) -> None:
    """Copy each array to the start of its tensor."""
    for tensor, array in zip(tensors, arrays, strict=True):
        tensor[: len(array)] = torch.from_numpy(array)
