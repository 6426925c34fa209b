"""Parakeet's greedy search on torch. All windows decode together, in tensors at fixed addresses for CUDA graphs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from speechfleet.worker.models.parakeet.checkpoint import Shape
from speechfleet.worker.models.parakeet.engine import Tokens
from speechfleet.worker.models.parakeet.torch_encoder import ACTIVATIONS
from speechfleet.worker.models.runtime.cuda_graphs import CudaGraphs
from speechfleet.worker.models.runtime.torch_layers import TorchWeights

#: Checking whether all windows are finished waits for the GPU, so this many decode steps run between checks.
_STEPS_PER_CHECK = 16
_ROW_BUCKETS = (8, 32, 64, 96, 128, 192, 256, 512)


class Transducer:
    """The prediction network and the joint network."""

    def __init__(self, weights: TorchWeights, shape: Shape) -> None:
        self._embeddings = weights["decoder.embedding.weight"]
        self._activate = ACTIVATIONS[shape.hidden_act]
        self._lstm = [
            [
                weights[f"decoder.lstm.{name}_l{layer}"]
                for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            ]
            for layer in range(shape.num_decoder_layers)
        ]
        self._project = weights.linear("decoder.decoder_projector")
        self._head = weights.linear("joint.head")

    def __call__(self, frames: Tensor, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Run one decode step, with the arguments and results of `Engine.decode_step`."""
        before = states.chunk(2 * len(self._lstm), dim=1)
        after = []
        x = self._embeddings.index_select(0, tokens)
        for layer, weights in enumerate(self._lstm):
            x, cell = torch.lstm_cell(x, before[2 * layer : 2 * layer + 2], *weights)
            after += [x, cell]
        return self._head(self._activate(self._project(x) + frames)), torch.cat(after, dim=1)


class GreedySearch:
    def __init__(self, transducer: Transducer, shape: Shape, max_frames: int, device: torch.device) -> None:
        self._transducer = transducer
        self._shape = shape
        rows = _ROW_BUCKETS[-1]
        self.graphs = CudaGraphs(device, "Parakeet")
        self._durations = torch.tensor(shape.durations, device=device)
        #: All windows' encoder frames, concatenated.
        self._frames = torch.zeros(max_frames, shape.decoder_hidden_size, device=device)
        #: For each row: its current frame, its end frame, the count of tokens emitted at this frame, and its last
        #: token.
        self._counters = torch.zeros(4, rows, dtype=torch.long, device=device)
        self._states = torch.zeros(rows, shape.state_size, device=device)
        #: The token, frame, duration and probability from each row's latest `_STEPS_PER_CHECK` decode steps.
        self._emitted = torch.zeros(rows, _STEPS_PER_CHECK, 4, device=device)
        self.outputs = (self._counters, self._states, self._emitted)

    def verify_graphs(self, window: Tensor) -> None:
        self.graphs.verify(self.decode_steps, _ROW_BUCKETS[:1], lambda: self._start([window]), self.outputs)

    def __call__(self, windows: Sequence[Tensor]) -> list[Tokens]:
        fits = len(windows) <= _ROW_BUCKETS[-1] and sum(map(len, windows)) <= len(self._frames)
        if not fits and len(windows) > 1:
            half = len(windows) // 2
            return self(windows[:half]) + self(windows[half:])
        starts = self._start(windows)
        rows = self.graphs.bucket(len(windows), _ROW_BUCKETS)
        history: list[Tensor] = []
        while not history or (self._counters[0] < self._counters[1]).any():
            self.graphs.run(self.decode_steps, rows)
            history.append(self._emitted[: len(windows)].clone())
        by_window = torch.cat(history, dim=1).cpu().numpy()
        is_emitted = by_window[..., 0] != self._shape.blank_token_id
        by_window[..., 1] -= np.array(starts)[:, None]
        emitted = by_window[is_emitted].astype(np.float64)
        return np.split(emitted, is_emitted.sum(axis=1).cumsum()[:-1])

    def decode_steps(self, rows: int) -> None:
        """Advance the first `rows` by `_STEPS_PER_CHECK` decode steps, without waiting for the GPU."""
        shape = self._shape
        states = self._states[:rows]
        frame, end, symbols, last = self._counters[:, :rows]
        for number in range(_STEPS_PER_CHECK):
            encoded = self._frames.index_select(0, frame.clamp(max=len(self._frames) - 1))
            logits, after = self._transducer(encoded, last, states)
            probabilities, tokens = logits[:, : shape.vocab_size].softmax(dim=1).max(dim=1)
            advances = self._durations.index_select(0, logits[:, shape.vocab_size :].argmax(dim=1))
            tokens = tokens.masked_fill(frame >= end, shape.blank_token_id)
            is_blank = tokens == shape.blank_token_id
            self._emitted[:rows, number, :3] = torch.stack([tokens, frame, advances], dim=1)
            self._emitted[:rows, number, 3] = probabilities
            last.copy_(torch.where(is_blank, last, tokens))
            states.copy_(torch.where(is_blank[:, None], states, after))
            advances = torch.maximum(
                advances, (is_blank | (symbols + 1 >= shape.max_symbols_per_step)).long()
            )
            frame += advances
            symbols.add_(1).mul_(advances == 0)

    def _start(self, windows: Sequence[Tensor]) -> list[int]:
        """Load the windows and reset the search. Returns the index of each window's first frame."""
        edges = np.cumsum([0, *map(len, windows)])
        torch.cat(list(windows), out=self._frames[: edges[-1]])
        counters = np.zeros(self._counters.shape, np.int64)
        counters[0, : len(windows)] = edges[:-1]
        counters[1, : len(windows)] = edges[1:]
        counters[3] = self._shape.blank_token_id
        self._counters.copy_(torch.from_numpy(counters))
        self._states.zero_()
        return list(edges[:-1].tolist())
