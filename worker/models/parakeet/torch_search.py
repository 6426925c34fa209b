"""Parakeet's greedy search on torch. All windows decode together, in tensors at fixed addresses for CUDA graphs."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from speechfleet.worker.models.parakeet.engine import Tokens, emitted_tokens
from speechfleet.worker.models.parakeet.torch_transducer import Transducer
from speechfleet.worker.models.runtime.compiled import Compiled, Compiling
from speechfleet.worker.models.runtime.cuda_graphs import CudaGraphs

#: Checking whether all windows are finished waits for the GPU, so this many decode steps run between checks.
STEPS_PER_CHECK = 16
ROW_BUCKETS = (8, 32, 64, 96, 128, 192, 256, 512)
#: A search's kernels are tiny, and this high CUDA priority lets them slip in between those of the next batch's encoder.
PRIORITY = -1


class Frames:
    """The encoder's output for the windows that are being searched, one window after another."""

    def __init__(self, transducer: Transducer, count: int) -> None:
        self.values = transducer.zeros(count, transducer.shape.decoder_hidden_size)

    def groups(self, windows: Sequence[Tensor]) -> Iterator[slice]:
        """Cut a batch into groups that can be searched together."""
        first = total = 0
        for at, window in enumerate(windows):
            if at - first == ROW_BUCKETS[-1] or total + len(window) > len(self.values):
                yield slice(first, at)
                first, total = at, 0
            total += len(window)
        yield slice(first, len(windows))

    def load(self, windows: Sequence[Tensor]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns the frames at which each row starts and ends. The rows after the windows are empty."""
        lengths = np.zeros(ROW_BUCKETS[-1], np.int64)
        lengths[: len(windows)] = list(map(len, windows))
        ends = lengths.cumsum()
        self.values[: ends[-1]] = torch.cat(list(windows))
        return ends - lengths, ends


def greedy_step(
    transducer: Transducer, frames: Tensor, counters: Tensor, states: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """One decode step. Returns the new `counters` and `states`, and the fields of each row's `EmittedToken`."""
    shape = transducer.shape
    frame, end, symbols, last = counters.unbind(1)
    logits, durations, after = transducer(frames, frame, last, states)
    probabilities, tokens = logits.softmax(dim=1).max(dim=1)
    tokens = tokens.masked_fill(frame >= end, shape.blank_token_id)
    is_blank = tokens == shape.blank_token_id
    advances = durations.maximum((is_blank | (symbols + 1 >= shape.max_symbols_per_step)).long())
    counters = torch.stack(
        [frame + advances, end, (symbols + 1) * (advances == 0), last.where(is_blank, tokens)], 1
    )
    emitted = torch.stack([tokens, frame, durations, probabilities], dim=1)
    return counters, states.where(is_blank[:, None], after), emitted


class GreedySearch:
    def __init__(self, transducer: Transducer, frames: Frames, compiling: Compiling | None) -> None:
        self._transducer, self._frames = transducer, frames
        rows, device = ROW_BUCKETS[-1], frames.values.device
        self.graphs = CudaGraphs(device, "Parakeet", PRIORITY)
        #: For each row: its current frame, its end frame, the count of tokens emitted at this frame, and its last
        #: token.
        self._counters = torch.zeros(rows, 4, dtype=torch.long, device=device)
        self._states = transducer.zeros(rows, transducer.shape.state_size)
        #: What each row emitted in its latest `STEPS_PER_CHECK` decode steps.
        self._emitted = torch.zeros(rows, STEPS_PER_CHECK, 4, device=device)
        self.step = Compiled(greedy_step, self._examples, compiling, variant=transducer.variant)

    def verify_graphs(self, window: Tensor) -> None:
        outputs = (self._counters, self._states, self._emitted)
        self.graphs.verify(self.decode_steps, ROW_BUCKETS[:1], lambda: self._start([window]), outputs)

    def __call__(self, windows: Sequence[Tensor]) -> list[Tokens]:
        """Search one of `Frames.groups`."""
        if self.step.adopt():
            self.graphs.clear()
        starts = self._start(windows)
        rows = self.graphs.bucket(len(windows), ROW_BUCKETS)
        history: list[Tensor] = []
        while not history or (self._counters[:, 0] < self._counters[:, 1]).any():
            self.graphs.run(self.decode_steps, rows)
            history.append(self._emitted[: len(windows)].clone())
        by_window = torch.cat(history, dim=1).cpu().numpy()
        return emitted_tokens(by_window, starts[: len(windows)], self._transducer.shape.blank_token_id)

    def decode_steps(self, rows: int) -> None:
        """Advance the first `rows` by `STEPS_PER_CHECK` decode steps, without waiting for the GPU."""
        counters, states = self._counters[:rows].clone(), self._states[:rows].clone()
        history = []
        for _ in range(STEPS_PER_CHECK):
            counters, states, emitted = self.step(self._transducer, self._frames.values, counters, states)
            history.append(emitted)
        self._counters[:rows], self._states[:rows] = counters, states
        self._emitted[:rows] = torch.stack(history, dim=1)

    def _start(self, windows: Sequence[Tensor]) -> NDArray[np.int64]:
        """Load the windows and reset the search. Returns each row's first frame."""
        starts, ends = self._frames.load(windows)
        blanks = np.full_like(starts, self._transducer.shape.blank_token_id)
        self._counters.copy_(torch.from_numpy(np.column_stack([starts, ends, np.zeros_like(starts), blanks])))
        self._states.zero_()
        return starts

    def _examples(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        transducer = self._transducer

        def arguments(rows: int, frames: int) -> tuple[Any, ...]:
            counters = self._counters.new_tensor([[row, frames, 0, row % 7] for row in range(rows)])
            noise = transducer.noise(frames, transducer.shape.decoder_hidden_size)
            return transducer, noise, counters, transducer.noise(rows, transducer.shape.state_size)

        return arguments(130, 3000), arguments(200, 300)
