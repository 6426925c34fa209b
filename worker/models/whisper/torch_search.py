"""Continuous batching for Whisper's decoder: a row that finishes is given to the next window that waits."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from speechfleet.worker.models.runtime.cuda_graphs import StepGraphs
from speechfleet.worker.models.whisper.engine import Attempt
from speechfleet.worker.models.whisper.loops import ends_in_loop
from speechfleet.worker.models.whisper.torch_rows import SOUND_POSITIONS, Encoded, Rows, RowState
from speechfleet.worker.models.whisper.vocabulary import Vocabulary

#: Looking for finished rows waits for a GPU, so it is done only after this many steps.
_STEPS_A_CHECK = 8
#: A graph's sizes, below the largest. Those of sound fit windows of 10 s and of 20 s, with their sampled padding.
_ROW_BUCKETS, _SOUND_BUCKETS, _TEXT_BUCKETS = (2, 8, 32), (592, 1056), (128,)


@dataclass
class _Task:
    number: int
    window: Encoded
    prompt: list[int]
    #: An upper bound on the positions that its text has filled.
    length: int


class BatchSearch:
    def __init__(self, rows: Rows, vocabulary: Vocabulary, device: torch.device) -> None:
        self._rows, self._vocabulary = rows, vocabulary
        self.graphs = StepGraphs(device, "Whisper")
        self._steps = 1 if device.type == "cpu" else _STEPS_A_CHECK
        self._row_buckets, self._sound_buckets, self._text_buckets = (
            [*(each for each in buckets if each < most), most]
            for buckets, most in (
                (_ROW_BUCKETS, rows.count),
                (_SOUND_BUCKETS, SOUND_POSITIONS),
                (_TEXT_BUCKETS, rows.text_positions),
            )
        )

    def verify_graphs(self, window: Encoded) -> None:
        def start() -> None:
            self._rows.fill([0], [window], [[self._vocabulary.start]])

        sizes = self._sizes({0: _Task(0, window, [], 2)})
        self.graphs.verify(self._rows.step, sizes, start, [each[0] for each in self._rows.outputs])

    def __call__(
        self, windows: Sequence[Encoded], prompts: Sequence[list[int]], temperature: float
    ) -> list[Attempt]:
        tasks = (
            _Task(number, window, prompt, len(prompt))
            for number, (window, prompt) in enumerate(zip(windows, prompts, strict=True))
        )
        # The longest go first, so that the last rows end together.
        waiting = deque(sorted(tasks, key=lambda task: -len(task.window.bias)))
        active: dict[int, _Task] = {}
        attempts: dict[int, Attempt] = {}
        # Seeded, so that a job which is run again gives the same text.
        random = np.random.default_rng(0)
        self._rows.noise.zero_()
        while waiting or active:
            self._admit(waiting, active)
            self._compact(active)
            sizes = self._sizes(active)
            for _ in range(self._steps):
                if temperature:
                    noise = temperature * random.gumbel(size=self._vocabulary.size)
                    self._rows.noise.copy_(torch.from_numpy(noise.astype(np.float32)))
                self.graphs.run(self._rows.step, *sizes)
            states = self._rows.read(max(active) + 1)
            for row, task in list(active.items()):
                task.length = max(task.length, len(states[row].tokens))
                if attempt := self._attempt(row, task, states[row]):
                    attempts[active.pop(row).number] = attempt
        return [attempts[number] for number in range(len(windows))]

    def _admit(self, waiting: deque[_Task], active: dict[int, _Task]) -> None:
        free = [row for row in range(self._rows.count) if row not in active][: len(waiting)]
        if tasks := [waiting.popleft() for _ in free]:
            self._rows.fill(free, [task.window for task in tasks], [task.prompt for task in tasks])
            active.update(zip(free, tasks, strict=True))

    def _compact(self, active: dict[int, _Task]) -> None:
        """Move the last rows forward, where that lets a smaller bucket run."""
        enough = self.graphs.bucket(len(active), self._row_buckets)
        free = (row for row in range(enough) if row not in active)
        for row in [row for row in active if row >= enough]:
            self._rows.move(row, to := next(free))
            active[to] = active.pop(row)

    def _sizes(self, active: dict[int, _Task]) -> tuple[int, int, int]:
        text = min(self._rows.text_positions, max(task.length for task in active.values()) + self._steps)
        return (
            self.graphs.bucket(max(active) + 1, self._row_buckets),
            self.graphs.bucket(max(len(task.window.bias) for task in active.values()), self._sound_buckets),
            self.graphs.bucket(text, self._text_buckets),
        )

    def _attempt(self, row: int, task: _Task, state: RowState) -> Attempt | None:
        """None while the row has more to write."""
        tokens, end = state.tokens[len(task.prompt) :], self._vocabulary.end
        if math.isnan(state.log_probability):
            self._rows.clear(row)
            return Attempt([], False, -math.inf, 0)
        if state.is_running and not ends_in_loop(tokens, end):
            return None
        is_finished = tokens[-1] == end
        tokens = tokens[:-1] if is_finished else tokens
        return Attempt(
            tokens, is_finished, state.log_probability / (len(tokens) + 1), state.no_speech_probability
        )
