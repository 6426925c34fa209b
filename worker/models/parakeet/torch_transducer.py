"""Parakeet's prediction network and joint network on torch, which both of its searches run."""

import torch
from torch import Tensor
from torch.nn import functional

from speechfleet.worker.models.parakeet.checkpoint import Shape
from speechfleet.worker.models.parakeet.torch_encoder import ACTIVATIONS
from speechfleet.worker.models.runtime.torch_layers import Linear, TorchWeights, noise_like

#: The logits are padded to a multiple of this, or the tensor cores would not be used.
_ALIGNMENT = 64


class Transducer:
    def __init__(self, weights: TorchWeights, float32_weights: TorchWeights, shape: Shape) -> None:
        self.shape = shape
        #: What tells this network's compiled functions from another's.
        self.variant = shape, weights.dtype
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
        self._head = Linear(
            *(self._centred(each).to(weights.dtype) for each in float32_weights.layer("joint.head"))
        )
        self._durations = torch.tensor(shape.durations, device=weights.device)

    def __call__(
        self, frames: Tensor, at: Tensor, tokens: Tensor, states: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run one decode step. Each row has its index `at` in `frames`, its last token, and the LSTM's state before it.

        Returns the tokens' logits in float32, the predicted duration, and the state after the last token.
        """
        before = states.chunk(2 * len(self._lstm), dim=1)
        after = []
        x = self._embeddings.index_select(0, tokens)
        for layer, weights in enumerate(self._lstm):
            x, cell = torch.lstm_cell(x, before[2 * layer : 2 * layer + 2], *weights)
            after += [x, cell]
        encoded = frames.index_select(0, at.clamp(max=len(frames) - 1))
        logits = self._head(self._activate(self._project(x) + encoded))
        size = self.shape.vocab_size
        durations = self._durations.index_select(
            0, logits[:, size : size + len(self._durations)].argmax(dim=1)
        )
        return logits[:, :size].float(), durations, torch.cat(after, dim=1)

    def zeros(self, *size: int) -> Tensor:
        return self._embeddings.new_zeros(size)

    def noise(self, *size: int) -> Tensor:
        return noise_like(self.zeros(*size))

    def _centred(self, rows: Tensor) -> Tensor:
        """The head's weight or bias, padded, and without the offset common to all logits, which wastes precision."""
        centred = torch.cat([each - each.mean(dim=0) for each in rows.tensor_split([self.shape.vocab_size])])
        return functional.pad(centred, (0, 0) * (rows.ndim - 1) + (0, -len(rows) % _ALIGNMENT))
