"""Whisper's encoder and decoder on torch. The caller owns the KV caches, so it supplies the decoder's attention."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from speechfleet.worker.models.runtime.attention import BiasedAttention
from speechfleet.worker.models.runtime.torch_layers import TorchWeights, attend, join_heads, split_heads
from speechfleet.worker.models.whisper.checkpoint import Shape

#: A function from a layer's number, its queries, and its new keys and values (stacked) to the attention's output.
SelfAttention = Callable[[int, Tensor, Tensor], Tensor]
#: A function from a layer's number and its queries to the output of attention over the encoder's positions.
CrossAttention = Callable[[int, Tensor], Tensor]


class _Layer:
    def __init__(self, weights: TorchWeights, name: str, heads: int) -> None:
        self.heads = heads
        self._norm = weights.norm(f"{name}.self_attn_layer_norm")
        self._projections = weights.linear(*(f"{name}.self_attn.{each}_proj" for each in "qkv"))
        self.out = weights.linear(f"{name}.self_attn.out_proj")
        self._last_norm = weights.norm(f"{name}.final_layer_norm")
        self._up, self._down = weights.linear(f"{name}.fc1"), weights.linear(f"{name}.fc2")

    def project(self, x: Tensor) -> Tensor:
        """The self-attention's queries, keys and values, stacked."""
        return split_heads(self._projections(self._norm(x)), 3, self.heads)

    def feed_forward(self, x: Tensor) -> Tensor:
        return self._down(functional.gelu(self._up(self._last_norm(x))))


class _DecoderLayer(_Layer):
    def __init__(self, weights: TorchWeights, name: str, heads: int) -> None:
        super().__init__(weights, name, heads)
        self.cross_norm = weights.norm(f"{name}.encoder_attn_layer_norm")
        self.cross_query = weights.linear(f"{name}.encoder_attn.q_proj")
        self.cross_keys_values = weights.linear(*(f"{name}.encoder_attn.{each}_proj" for each in "kv"))
        self.cross_out = weights.linear(f"{name}.encoder_attn.out_proj")


class Network:
    def __init__(self, weights: TorchWeights, shape: Shape) -> None:
        self.shape = shape
        self.device = weights.device
        self.dtype = weights.dtype
        #: How the encoder attends in windows with shortened padding.
        self.attend_with_bias: BiasedAttention = attend
        self._convolutions = [weights.layer(f"encoder.conv{number}") for number in (1, 2)]
        self._encoder_positions = weights["encoder.embed_positions.weight"]
        self._encoder = [
            _Layer(weights, f"encoder.layers.{number}", shape.encoder_attention_heads)
            for number in range(shape.encoder_layers)
        ]
        self._decoder = [
            _DecoderLayer(weights, f"decoder.layers.{number}", shape.decoder_attention_heads)
            for number in range(shape.decoder_layers)
        ]
        self._encoder_norm = weights.norm("encoder.layer_norm")
        self._decoder_norm = weights.norm("decoder.layer_norm")
        self._decoder_positions = weights["decoder.embed_positions.weight"]
        # The vocabulary is padded to a multiple of 64, since a GPU's fast matrix kernels need aligned rows of logits.
        padding = (0, 0, 0, -shape.vocab_size % 64)
        self._embeddings = self._head = functional.pad(weights["decoder.embed_tokens.weight"], padding)
        if "proj_out.weight" in weights:
            self._head = functional.pad(weights["proj_out.weight"], padding)

    def encode(self, features: Tensor, is_kept: Tensor, positions: Tensor, bias: Tensor | None) -> Tensor:
        """Run the encoder on `features` [rows, bands, frames]. `is_kept` [rows, 1, frames] is false on padding."""
        first, second = self._convolutions
        x = functional.gelu(functional.conv1d(features * is_kept, *first, padding=1))
        x = functional.gelu(functional.conv1d(x * is_kept, *second, stride=2, padding=1))
        x = self._encoder_positions[positions].add_(x.mT)
        for layer in self._encoder:
            projected = layer.project(x)
            queries, stacked = projected[0], projected[1:]
            mixed = (
                attend(queries, stacked) if bias is None else self.attend_with_bias(queries, stacked, bias)
            )
            x += layer.out(join_heads(mixed))
            x += layer.feed_forward(x)
        return self._encoder_norm(x)

    def cross_keys_values(self, number: int, encoded: Tensor) -> Tensor:
        """A decoder layer's cross-attention keys and values, stacked."""
        layer = self._decoder[number]
        return split_heads(layer.cross_keys_values(encoded), 2, layer.heads)

    def decode(
        self,
        tokens: Tensor,
        positions: Tensor,
        self_attention: SelfAttention,
        cross_attention: CrossAttention,
    ) -> Tensor:
        x = functional.embedding(tokens, self._embeddings)
        x = x + functional.embedding(positions, self._decoder_positions)
        for number, layer in enumerate(self._decoder):
            projected = layer.project(x)
            x += layer.out(join_heads(self_attention(number, projected[0], projected[1:])))
            queries = split_heads(layer.cross_query(layer.cross_norm(x)), 1, layer.heads)[0]
            x += layer.cross_out(join_heads(cross_attention(number, queries)))
            x += layer.feed_forward(x)
        return self._decoder_norm(x)

    def logits(self, decoded: Tensor, tokens: Tensor | None = None) -> Tensor:
        """The float32 logits of the given `tokens`, or of the whole vocabulary."""
        if tokens is not None:
            return functional.linear(decoded, self._head[tokens]).float()
        return functional.linear(decoded, self._head)[..., : self.shape.vocab_size].float()
