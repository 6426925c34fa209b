"""Parakeet's greedy search on torch: all windows together, in tensors at fixed addresses."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from speechfleet.worker.models.parakeet.checkpoint import Shape
from speechfleet.worker.models.parakeet.engine import Tokens
from speechfleet.worker.models.parakeet.torch_encoder import ACTIVATIONS
from speechfleet.worker.models.runtime.cuda_graphs import StepGraphs
from speechfleet.worker.models.runtime.torch_layers import TorchWeights

#: Asking whether all windows are finished waits for the device, so a step is this many moves.
_MOVES = 16
_ROW_BUCKETS = (8, 32, 64, 96, 128, 192, 256, 512)


class Transducer:
    """The prediction network and the joint network."""

    def __init__(self, weights: TorchWeights, shape: Shape) -> None:
        self._embeddings, self._activate = weights["decoder.embedding.weight"], ACTIVATIONS[shape.hidden_act]
        self._lstm = [
            [
                weights[f"decoder.lstm.{name}_l{layer}"]
                for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            ]
            for layer in range(shape.num_decoder_layers)
        ]
        self._project, self._head = weights.linear("decoder.decoder_projector"), weights.linear("joint.head")

    def __call__(self, frames: Tensor, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """As `Engine.step`."""
        before, after = states.chunk(2 * len(self._lstm), dim=1), []
        x = self._embeddings.index_select(0, tokens)
        for layer, weights in enumerate(self._lstm):
            x, cell = torch.lstm_cell(x, before[2 * layer : 2 * layer + 2], *weights)
            after += [x, cell]
        return self._head(self._activate(self._project(x) + frames)), torch.cat(after, dim=1)


class GreedySearch:
    def __init__(self, transducer: Transducer, shape: Shape, max_frames: int, device: torch.device) -> None:
        self._transducer, self._shape, rows = transducer, shape, _ROW_BUCKETS[-1]
        self.graphs = StepGraphs(device, "Parakeet")
        self._durations = torch.tensor(shape.durations, device=device)
        #: All windows' frames, one after another.
        self._frames = torch.zeros(max_frames, shape.decoder_hidden_size, device=device)
        #: Each row's frame, the frame after its last, the tokens written at this frame so far, and its last token.
        self._counters = torch.zeros(4, rows, dtype=torch.long, device=device)
        self._states = torch.zeros(rows, shape.state_size, device=device)
        #: The token, frame, duration and probability of each row's moves in the last step.
        self._written = torch.zeros(rows, _MOVES, 4, device=device)
        self.outputs = (self._counters, self._states, self._written)

    def verify_graphs(self, window: Tensor) -> None:
        self.graphs.verify(self.step, _ROW_BUCKETS[:1], lambda: self._start([window]), self.outputs)

    def __call__(self, windows: Sequence[Tensor]) -> list[Tokens]:
        if len(windows) > 1 and (
            len(windows) > _ROW_BUCKETS[-1] or sum(map(len, windows)) > len(self._frames)
        ):
            return self(windows[: len(windows) // 2]) + self(windows[len(windows) // 2 :])
        starts, rows = self._start(windows), self.graphs.bucket(len(windows), _ROW_BUCKETS)
        steps: list[Tensor] = []
        while not steps or (self._counters[0] < self._counters[1]).any():
            self.graphs.run(self.step, rows)
            steps.append(self._written[: len(windows)].clone())
        by_window = torch.cat(steps, dim=1).cpu().numpy()
        is_written = by_window[..., 0] != self._shape.blank_token_id
        by_window[..., 1] -= np.array(starts)[:, None]
        written = by_window[is_written].astype(np.float64)
        return np.split(written, is_written.sum(axis=1).cumsum()[:-1])

    def step(self, rows: int) -> None:
        shape, states = self._shape, self._states[:rows]
        frame, end, symbols, last = self._counters[:, :rows]
        for number in range(_MOVES):
            heard = self._frames.index_select(0, frame.clamp(max=len(self._frames) - 1))
            logits, after = self._transducer(heard, last, states)
            probabilities, tokens = logits[:, : shape.vocab_size].softmax(dim=1).max(dim=1)
            moves = self._durations.index_select(0, logits[:, shape.vocab_size :].argmax(dim=1))
            tokens = tokens.masked_fill(frame >= end, shape.blank_token_id)
            is_blank = tokens == shape.blank_token_id
            self._written[:rows, number, :3] = torch.stack([tokens, frame, moves], dim=1)
            self._written[:rows, number, 3] = probabilities
            last.copy_(torch.where(is_blank, last, tokens))
            states.copy_(torch.where(is_blank[:, None], states, after))
            moves = torch.maximum(moves, (is_blank | (symbols + 1 >= shape.max_symbols_per_step)).long())
            frame += moves
            symbols.add_(1).mul_(moves == 0)

    def _start(self, windows: Sequence[Tensor]) -> list[int]:
        """Returns each window's first frame."""
        edges = np.cumsum([0, *map(len, windows)])
        torch.cat(list(windows), out=self._frames[: edges[-1]])
        counters = np.zeros(self._counters.shape, np.int64)
        counters[:2, : len(windows)], counters[3] = (edges[:-1], edges[1:]), self._shape.blank_token_id
        self._counters.copy_(torch.from_numpy(counters))
        self._states.zero_()
        return list(edges[:-1].tolist())
