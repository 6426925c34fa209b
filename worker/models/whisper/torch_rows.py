"""The decoder's state, with a row for each window, and its decode step. Tensors stay in place for CUDA graphs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.runtime.attention import BiasedAttention
from speechfleet.worker.models.runtime.padding import round_up
from speechfleet.worker.models.runtime.torch_layers import attend
from speechfleet.worker.models.whisper.checkpoint import Shape
from speechfleet.worker.models.whisper.features import POSITIONS
from speechfleet.worker.models.whisper.search import LATEST_FIRST_TIMESTAMP
from speechfleet.worker.models.whisper.torch_network import Network
from speechfleet.worker.models.whisper.vocabulary import Vocabulary


def aligned(length: int) -> int:
    """Round a length up to a multiple of 16. At other lengths, fused attention makes a padded copy of its bias."""
    return round_up(length, 16)


CROSS_POSITIONS = aligned(POSITIONS)


@dataclass(frozen=True)
class TorchEncoderOutput:
    """A window's encoder output on the device as [positions, width], and each position's attention bias."""

    states: Tensor
    bias: Samples


@dataclass(frozen=True)
class RowState:
    #: The prompt, followed by the tokens generated so far.
    tokens: list[int]
    is_running: bool
    log_probability: float
    no_speech_probability: float


def stack_biases(biases: Sequence[Samples], length: int) -> Samples:
    """Stack attention biases as [rows, 1, 1, length], with -inf on the padding."""
    stacked = np.full((len(biases), 1, 1, length), -np.inf, np.float32)
    for row, bias in zip(stacked, biases, strict=True):
        row[..., : len(bias)] = bias
    return stacked


def cache_values_per_row(shape: Shape) -> int:
    """The number of values that one row has in the self-attention and cross-attention KV caches."""
    return 2 * shape.decoder_layers * shape.d_model * (CROSS_POSITIONS + shape.max_target_positions)


class DecoderRows:
    def __init__(self, network: Network, vocabulary: Vocabulary, count: int) -> None:
        self._network = network
        self._vocabulary = vocabulary
        self.count = count
        self.attend_in_step: BiasedAttention = attend
        shape = network.shape
        device = network.device
        heads = shape.decoder_attention_heads
        self.text_positions = shape.max_target_positions
        self._self_cache, self._cross_cache = (
            torch.zeros(
                (shape.decoder_layers, 2, count, heads, length, shape.d_model // heads),
                dtype=network.dtype,
                device=device,
            )
            for length in (self.text_positions, CROSS_POSITIONS)
        )
        self._cross_bias = torch.zeros(count, 1, 1, CROSS_POSITIONS, dtype=network.dtype, device=device)
        self._tokens = torch.zeros(count, self.text_positions + 1, dtype=torch.long, device=device)
        #: For each row: the position of the next token to feed, the prompt's length, the latest timestamp, and 1 while
        #: the row is running.
        self._counters = torch.zeros(count, 4, dtype=torch.long, device=device)
        #: For each row: the log probability of its generated tokens, and the probability of no speech.
        self._scores = torch.zeros(count, 2, device=device)
        #: Noise that is added to the logits before the argmax: zero for greedy decoding, and Gumbel noise for sampling.
        self.noise = torch.zeros(vocabulary.size, device=device)
        self._indices = torch.arange(max(vocabulary.size, self.text_positions), device=device)
        suppressed = np.isin(np.arange(vocabulary.size), vocabulary.suppressed)
        self._is_suppressed = torch.tensor(suppressed, device=device)
        self.outputs = (self._tokens, self._counters, self._scores)

    def fill(
        self, rows: Sequence[int], windows: Sequence[TorchEncoderOutput], prompts: Sequence[list[int]]
    ) -> None:
        """Start decoding `windows` in `rows`.

        A prompt's tokens before its start token go into the KV cache in one pass. Decode steps feed the rest.
        """
        network = self._network
        first_timestamp = self._vocabulary.first_timestamp
        starts = [prompt.index(self._vocabulary.start) for prompt in prompts]
        tokens = np.zeros((len(rows), self._tokens.shape[1]), np.int64)
        for own, prompt in zip(tokens, prompts, strict=True):
            own[: len(prompt)] = prompt
        counters = [
            (start, len(prompt), first_timestamp, 1) for start, prompt in zip(starts, prompts, strict=True)
        ]
        biases = stack_biases([window.bias for window in windows], CROSS_POSITIONS)
        index = torch.tensor(rows, device=network.device)
        for table, values in ((self._tokens, tokens), (self._counters, counters), (self._cross_bias, biases)):
            table[index] = torch.tensor(values, dtype=table.dtype, device=network.device)
        self._scores.index_fill_(0, index, 0)
        encoded = pad_sequence([window.states for window in windows], batch_first=True)
        for number, cache in enumerate(self._cross_cache):
            cache[:, index, :, : encoded.shape[1]] = network.cross_keys_values(number, encoded)
        if max(starts):
            self._prefill(index, max(starts), aligned(encoded.shape[1]))

    def decode_step(self, rows: int, cross_length: int, self_length: int) -> None:
        """Advance the first `rows` by one token, attending to the given lengths of the two KV caches."""
        vocabulary = self._vocabulary
        tokens = self._tokens[:rows]
        position, prompt_length, latest, running = self._counters[:rows].split(1, dim=1)
        log_probability, no_speech = self._scores[:rows].split(1, dim=1)
        last = tokens.gather(1, position)
        before = tokens.gather(1, (position - 1).clamp(min=0))
        logits = self._logits(last, position, cross_length, self_length)
        silence = (logits[:, vocabulary.no_speech, None] - logits.logsumexp(1, keepdim=True)).exp()
        no_speech.copy_(torch.where((last == vocabulary.start) & (running > 0), silence, no_speech))

        # The count of generated tokens, which is negative while a row is still being fed its prompt.
        generated = position + 1 - prompt_length
        logits = self._apply_timestamp_rules(logits, generated, last, before, latest)
        chosen = (logits + self.noise).argmax(1, keepdim=True)
        generates = (running > 0) & (generated >= 0)
        log_probability += (logits.gather(1, chosen) - logits.logsumexp(1, keepdim=True)).where(generates, 0)
        tokens.scatter_(1, position + 1, chosen.where(generates, tokens.gather(1, position + 1)))
        latest.copy_(latest.maximum(chosen * generates))
        position += running
        running *= ~(generates & ((chosen == vocabulary.end) | (generated + 1 >= vocabulary.max_new_tokens)))

    def read(self, rows: int) -> list[RowState]:
        """Copy the first rows' state to the host, which waits for the device."""
        tokens, counters, scores = (each[:rows].cpu().numpy() for each in self.outputs)
        return [
            RowState(own[: position + 1].tolist(), bool(running), *score)
            for own, (position, *_, running), score in zip(
                tokens, counters.tolist(), scores.tolist(), strict=True
            )
        ]

    def move(self, row: int, to: int) -> None:
        for table in (*self.outputs, self._cross_bias):
            table[to] = table[row]
        for cache in (self._self_cache, self._cross_cache):
            cache[:, :, to] = cache[:, :, row]

    def clear(self, row: int) -> None:
        """Zero a row's KV caches after a float16 overflow, since NaNs would pass the mask and spoil its next window."""
        for cache in (self._self_cache, self._cross_cache):
            cache[:, :, row] = 0
        self._counters[row] = 0

    def _logits(self, last: Tensor, position: Tensor, cross_length: int, self_length: int) -> Tensor:
        rows = len(last)
        self_bias = self._cross_bias.new_zeros(rows, self_length).masked_fill(
            self._indices[:self_length] > position, -math.inf
        )

        def self_attention(number: int, queries: Tensor, new: Tensor) -> Tensor:
            cache = self._self_cache[number, :, :rows]
            cache.scatter_(3, position[None, :, :, None, None].expand_as(new), new)
            return self.attend_in_step(queries, cache[..., :self_length, :], self_bias[:, None, None])

        def cross_attention(number: int, queries: Tensor) -> Tensor:
            cache = self._cross_cache[number, :, :rows, :, :cross_length]
            return self.attend_in_step(queries, cache, self._cross_bias[:rows, ..., :cross_length])

        decoded = self._network.decode(last, position, self_attention, cross_attention)
        return self._network.logits(decoded[:, 0])

    def _apply_timestamp_rules(
        self, logits: Tensor, generated: Tensor, last: Tensor, before: Tensor, latest: Tensor
    ) -> Tensor:
        """Whisper's timestamp rules for all rows at once. `Search` has the same rules in a plainer form."""
        vocabulary = self._vocabulary
        first_timestamp = vocabulary.first_timestamp
        size = vocabulary.size
        token_ids = self._indices[:size]
        is_first = generated <= 0
        is_in_text = last < first_timestamp
        has_opened = ~is_in_text & ((generated == 1) | (before >= first_timestamp))
        has_closed = ~is_in_text & ~has_opened
        lowest = (has_closed * vocabulary.end).masked_fill(is_first, first_timestamp)
        lowest_stamp = (
            (latest + is_in_text).masked_fill(has_opened, size).masked_fill(is_first, first_timestamp)
        )
        highest = torch.full_like(last, size).masked_fill(is_first, first_timestamp + LATEST_FIRST_TIMESTAMP)
        logits = logits.masked_fill(self._is_suppressed | (token_ids < lowest), -math.inf)
        words, times = logits[:, :first_timestamp], logits[:, first_timestamp:]
        time_ids = token_ids[first_timestamp:]
        times.masked_fill_((time_ids < lowest_stamp) | (time_ids > highest), -math.inf)
        words.masked_fill_(times.logsumexp(1, keepdim=True) > words.amax(1, keepdim=True), -math.inf)
        return logits

    def _prefill(self, index: Tensor, length: int, cross_length: int) -> None:
        """Fill the self-attention KV cache of the rows `index` with their first `length` tokens, in one pass.

        A row with a shorter context gets surplus entries, which its decode steps later overwrite.
        """

        def self_attention(number: int, queries: Tensor, new: Tensor) -> Tensor:
            self._self_cache[number][:, index, :, :length] = new
            return attend(queries, new, is_causal=True)

        def cross_attention(number: int, queries: Tensor) -> Tensor:
            cache = self._cross_cache[number][:, index, :, :cross_length]
            return attend(queries, cache, self._cross_bias[index, ..., :cross_length])

        self._network.decode(
            self._tokens[index, :length], self._indices[:length], self_attention, cross_attention
        )
