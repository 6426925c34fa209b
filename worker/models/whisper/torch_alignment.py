"""The decoder's pass over a group of windows' known text, which gives the cross-attention that words are timed by."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from speechfleet.worker.models.runtime.torch_layers import attend
from speechfleet.worker.models.whisper.engine import Alignment, KnownText
from speechfleet.worker.models.whisper.torch_network import Network
from speechfleet.worker.models.whisper.torch_rows import TorchEncoderOutput, stack_biases
from speechfleet.worker.models.whisper.vocabulary import Vocabulary

#: Logits are made for this many tokens at a time, since each token's take 200 kB.
_LOGIT_ROWS = 512


def align(
    network: Network,
    vocabulary: Vocabulary,
    windows: Sequence[TorchEncoderOutput],
    texts: Sequence[KnownText],
) -> list[Alignment]:
    # One model's prompts have one length. The padding after a text doesn't affect it, since attention is causal.
    first = len(texts[0].prompt)
    rows = [torch.tensor([*text.prompt, vocabulary.no_timestamps, *text.tokens]) for text in texts]
    given = pad_sequence(rows, batch_first=True).to(network.device)
    encoded = pad_sequence([window.states for window in windows], batch_first=True)
    bias = encoded.new_tensor(stack_biases([window.bias for window in windows], encoded.shape[1]))
    audio_positions = given.new_tensor([text.audio_positions for text in texts])
    is_padding = torch.arange(encoded.shape[1], device=network.device) >= audio_positions[:, None, None]
    timing_heads = network.shape.timing_heads
    attention = torch.zeros(len(texts), given.shape[1] - first, encoded.shape[1], device=network.device)

    def self_attention(_: int, queries: Tensor, new: Tensor) -> Tensor:
        return attend(queries, new, is_causal=True)

    def cross_attention(number: int, queries: Tensor) -> Tensor:
        stacked = network.cross_keys_values(number, encoded)
        for head in (head for layer, head in timing_heads if layer == number):
            scores = (
                queries[:, head, first:].float() @ stacked[0, :, head].float().mT * stacked.shape[-1] ** -0.5
            )
            attention.add_(scores.masked_fill_(is_padding, -np.inf).softmax(2), alpha=1 / len(timing_heads))
        return attend(queries, stacked, bias)

    positions = torch.arange(given.shape[1], device=network.device)
    decoded = network.decode(given, positions, self_attention, cross_attention)
    probabilities = _probabilities(network, vocabulary, decoded[:, first:-1], given[:, first + 1 :]).tolist()
    weights = attention.to(network.dtype).cpu().numpy()
    return [
        Alignment(own[: len(text.tokens) + 1, : text.audio_positions].copy(), likelihoods[: len(text.tokens)])
        for own, likelihoods, text in zip(weights, probabilities, texts, strict=True)
    ]


def _probabilities(network: Network, vocabulary: Vocabulary, decoded: Tensor, tokens: Tensor) -> Tensor:
    """Each token's probability among the text tokens, given the decoder's output before it."""
    wanted = tokens.reshape(-1, 1).clamp(max=vocabulary.end - 1)
    chunks = zip(decoded.flatten(0, 1).split(_LOGIT_ROWS), wanted.split(_LOGIT_ROWS), strict=True)
    found = [network.logits(states)[:, : vocabulary.end].softmax(1).gather(1, own) for states, own in chunks]
    return torch.cat(found).view(tokens.shape)
