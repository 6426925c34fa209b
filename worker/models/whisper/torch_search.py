"""Continuous batching for Whisper's decoder: a row that finishes is given to the next window that waits."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from speechfleet.worker.models.runtime.cuda_graphs import CudaGraphs
from speechfleet.worker.models.runtime.loops import ends_in_loop
from speechfleet.worker.models.whisper.engine import Hypothesis
from speechfleet.worker.models.whisper.torch_rows import (
    CROSS_POSITIONS,
    DecoderRows,
    RowState,
    TorchEncoderOutput,
)
from speechfleet.worker.models.whisper.vocabulary import Vocabulary

#: Looking for finished rows waits for the GPU, so this many decode steps run between checks.
_STEPS_PER_CHECK = 8
#: The sizes for which CUDA graphs are recorded, besides the maximum: rows, and the lengths of the two KV caches.
_ROW_BUCKETS = (2, 8, 32)
_SELF_BUCKETS = (128,)
#: The cross-attention cache lengths that get CUDA graphs. They fit windows of 10 s and 20 s with shortened padding.
_CROSS_BUCKETS = (592, 1056)


@dataclass
class _Sequence:
    number: int
    window: TorchEncoderOutput
    prompt: list[int]
    #: An upper bound on the positions that the window has filled in the self-attention KV cache.
    length: int


def _buckets_up_to(buckets: Sequence[int], maximum: int) -> list[int]:
    return [*(size for size in buckets if size < maximum), maximum]


class BatchSearch:
    def __init__(self, rows: DecoderRows, vocabulary: Vocabulary, device: torch.device) -> None:
        self._rows = rows
        self._vocabulary = vocabulary
        self.graphs = CudaGraphs(device, "Whisper")
        self._steps_per_check = 1 if device.type == "cpu" else _STEPS_PER_CHECK
        self._row_buckets = _buckets_up_to(_ROW_BUCKETS, rows.count)
        self._cross_buckets = _buckets_up_to(_CROSS_BUCKETS, CROSS_POSITIONS)
        self._self_buckets = _buckets_up_to(_SELF_BUCKETS, rows.text_positions)

    def verify_graphs(self, window: TorchEncoderOutput) -> None:
        def start() -> None:
            self._rows.fill([0], [window], [[self._vocabulary.start]])

        sizes = self._sizes({0: _Sequence(0, window, [], 2)})
        self.graphs.verify(self._rows.decode_step, sizes, start, [each[0] for each in self._rows.outputs])

    def __call__(
        self, windows: Sequence[TorchEncoderOutput], prompts: Sequence[list[int]], temperature: float
    ) -> list[Hypothesis]:
        sequences = (
            _Sequence(number, window, prompt, len(prompt))
            for number, (window, prompt) in enumerate(zip(windows, prompts, strict=True))
        )
        # The longest windows go first, so that the batch doesn't end with one long window decoding alone.
        waiting = deque(sorted(sequences, key=lambda sequence: -len(sequence.window.bias)))
        active: dict[int, _Sequence] = {}
        hypotheses: dict[int, Hypothesis] = {}
        # Sampling is seeded, so that a job which is run again gives the same text.
        random = np.random.default_rng(0)
        self._rows.noise.zero_()
        while waiting or active:
            self._admit(waiting, active)
            self._compact(active)
            sizes = self._sizes(active)
            for _ in range(self._steps_per_check):
                if temperature:
                    noise = temperature * random.gumbel(size=self._vocabulary.size)
                    self._rows.noise.copy_(torch.from_numpy(noise.astype(np.float32)))
                self.graphs.run(self._rows.decode_step, *sizes)
            states = self._rows.read(max(active) + 1)
            for row, sequence in list(active.items()):
                sequence.length = max(sequence.length, len(states[row].tokens))
                if hypothesis := self._hypothesis(row, sequence, states[row]):
                    hypotheses[active.pop(row).number] = hypothesis
        return [hypotheses[number] for number in range(len(windows))]

    def _admit(self, waiting: deque[_Sequence], active: dict[int, _Sequence]) -> None:
        free = [row for row in range(self._rows.count) if row not in active][: len(waiting)]
        if sequences := [waiting.popleft() for _ in free]:
            self._rows.fill(
                free, [sequence.window for sequence in sequences], [sequence.prompt for sequence in sequences]
            )
            active.update(zip(free, sequences, strict=True))

    def _compact(self, active: dict[int, _Sequence]) -> None:
        """Move the last active rows into free earlier ones, where that lets a graph with fewer rows run."""
        enough = self.graphs.bucket(len(active), self._row_buckets)
        free = (row for row in range(enough) if row not in active)
        for row in [row for row in active if row >= enough]:
            to = next(free)
            self._rows.move(row, to)
            active[to] = active.pop(row)

    def _sizes(self, active: dict[int, _Sequence]) -> tuple[int, int, int]:
        self_length = min(
            self._rows.text_positions,
            max(sequence.length for sequence in active.values()) + self._steps_per_check,
        )
        return (
            self.graphs.bucket(max(active) + 1, self._row_buckets),
            self.graphs.bucket(
                max(len(sequence.window.bias) for sequence in active.values()), self._cross_buckets
            ),
            self.graphs.bucket(self_length, self._self_buckets),
        )

    def _hypothesis(self, row: int, sequence: _Sequence, state: RowState) -> Hypothesis | None:
        """The row's hypothesis, or None while it is still decoding."""
        tokens = state.tokens[len(sequence.prompt) :]
        end = self._vocabulary.end
        if math.isnan(state.log_probability):
            self._rows.clear(row)
            return Hypothesis([], False, -math.inf, 0)
        if state.is_running and not ends_in_loop(tokens, end):
            return None
        is_finished = tokens[-1] == end
        tokens = tokens[:-1] if is_finished else tokens
        return Hypothesis(
            tokens, is_finished, state.log_probability / (len(tokens) + 1), state.no_speech_probability
        )
