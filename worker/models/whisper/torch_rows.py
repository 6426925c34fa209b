"""The decoder's static state on the device, with a row for each window, and the step that advances all rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.runtime.padding import round_up
from speechfleet.worker.models.runtime.torch_layers import attend
from speechfleet.worker.models.whisper.checkpoint import Shape
from speechfleet.worker.models.whisper.features import POSITIONS
from speechfleet.worker.models.whisper.search import LATEST_FIRST_TIMESTAMP
from speechfleet.worker.models.whisper.torch_network import Network
from speechfleet.worker.models.whisper.vocabulary import Vocabulary


def aligned(length: int) -> int:
    """Fused attention copies a bias whose rows are no multiple of this."""
    return round_up(length, 16)


SOUND_POSITIONS = aligned(POSITIONS)


@dataclass(frozen=True)
class Encoded:
    """A window: positions by width, on the device, and what attention adds to each position's score."""

    states: Tensor
    bias: Samples


@dataclass(frozen=True)
class RowState:
    #: The prompt, and what has been written.
    tokens: list[int]
    is_running: bool
    log_probability: float
    no_speech_probability: float


def stack_biases(biases: Sequence[Samples], length: int) -> Samples:
    """As [rows, 1, 1, length], with the padding hidden."""
    stacked = np.full((len(biases), 1, 1, length), -np.inf, np.float32)
    for row, bias in zip(stacked, biases, strict=True):
        row[..., : len(bias)] = bias
    return stacked


def values_a_row(shape: Shape) -> int:
    """In its two KV caches."""
    return 2 * shape.decoder_layers * shape.d_model * (SOUND_POSITIONS + shape.max_target_positions)


class Rows:
    def __init__(self, network: Network, vocabulary: Vocabulary, count: int) -> None:
        self._network, self._vocabulary, self.count = network, vocabulary, count
        shape, device = network.shape, network.device
        heads, self.text_positions = shape.decoder_attention_heads, shape.max_target_positions
        self._text_cache, self._sound_cache = (
            torch.zeros(
                (shape.decoder_layers, 2, count, heads, length, shape.d_model // heads),
                dtype=network.dtype,
                device=device,
            )
            for length in (self.text_positions, SOUND_POSITIONS)
        )
        self._sound_bias = torch.zeros(count, 1, 1, SOUND_POSITIONS, dtype=network.dtype, device=device)
        self._tokens = torch.zeros(count, self.text_positions + 1, dtype=torch.long, device=device)
        #: The position of the token to feed next, the prompt's length, the latest timestamp, and 1 while it runs.
        self._counters = torch.zeros(count, 4, dtype=torch.long, device=device)
        #: The log probability of what it has written, and the probability of no speech.
        self._scores = torch.zeros(count, 2, device=device)
        #: Added to the logits before the choice. Gumbel noise makes that a sample.
        self.noise = torch.zeros(vocabulary.size, device=device)
        self._numbers = torch.arange(max(vocabulary.size, self.text_positions), device=device)
        suppressed = np.isin(np.arange(vocabulary.size), vocabulary.suppressed)
        self._is_suppressed = torch.tensor(suppressed, device=device)
        self.outputs = (self._tokens, self._counters, self._scores)

    def fill(self, rows: Sequence[int], windows: Sequence[Encoded], prompts: Sequence[list[int]]) -> None:
        """Each row starts at its prompt's start token. The steps feed it the few tokens that follow."""
        network, stamps = self._network, self._vocabulary.first_timestamp
        starts = [prompt.index(self._vocabulary.start) for prompt in prompts]
        tokens = np.zeros((len(rows), self._tokens.shape[1]), np.int64)
        for own, prompt in zip(tokens, prompts, strict=True):
            own[: len(prompt)] = prompt
        counters = [(start, len(prompt), stamps, 1) for start, prompt in zip(starts, prompts, strict=True)]
        biases = stack_biases([window.bias for window in windows], SOUND_POSITIONS)
        index = torch.tensor(rows, device=network.device)
        for table, values in ((self._tokens, tokens), (self._counters, counters), (self._sound_bias, biases)):
            table[index] = torch.tensor(values, dtype=table.dtype, device=network.device)
        self._scores.index_fill_(0, index, 0)
        encoded = pad_sequence([window.states for window in windows], batch_first=True)
        for number, cache in enumerate(self._sound_cache):
            cache[:, index, :, : encoded.shape[1]] = network.cross_keys(number, encoded)
        if max(starts):
            self._prefill(index, max(starts), aligned(encoded.shape[1]))

    def step(self, rows: int, sound: int, text: int) -> None:
        """Advance the first `rows` by a token, over that many positions of each cache."""
        vocabulary, tokens = self._vocabulary, self._tokens[:rows]
        position, prompt_length, latest, running = self._counters[:rows].split(1, dim=1)
        log_probability, no_speech = self._scores[:rows].split(1, dim=1)
        last, before = tokens.gather(1, position), tokens.gather(1, (position - 1).clamp(min=0))
        logits = self._logits(last, position, sound, text)
        silence = (logits[:, vocabulary.no_speech, None] - logits.logsumexp(1, keepdim=True)).exp()
        no_speech.copy_(torch.where((last == vocabulary.start) & (running > 0), silence, no_speech))

        written = position + 1 - prompt_length
        logits = self._apply_rules(logits, written, last, before, latest)
        chosen = (logits + self.noise).argmax(1, keepdim=True)
        writes = (running > 0) & (written >= 0)
        log_probability += (logits.gather(1, chosen) - logits.logsumexp(1, keepdim=True)).where(writes, 0)
        tokens.scatter_(1, position + 1, chosen.where(writes, tokens.gather(1, position + 1)))
        latest.copy_(latest.maximum(chosen * writes))
        position += running
        running *= ~(writes & ((chosen == vocabulary.end) | (written + 1 >= vocabulary.max_new_tokens)))

    def read(self, rows: int) -> list[RowState]:
        """This waits for the device."""
        tokens, counters, scores = (each[:rows].cpu().numpy() for each in self.outputs)
        return [
            RowState(own[: position + 1].tolist(), bool(running), *score)
            for own, (position, *_, running), score in zip(
                tokens, counters.tolist(), scores.tolist(), strict=True
            )
        ]

    def move(self, row: int, to: int) -> None:
        for table in (*self.outputs, self._sound_bias):
            table[to] = table[row]
        for cache in (self._text_cache, self._sound_cache):
            cache[:, :, to] = cache[:, :, row]

    def clear(self, row: int) -> None:
        """After an overflow. Attention's mask would not hide a NaN from the row's next window."""
        for cache in (self._text_cache, self._sound_cache):
            cache[:, :, row] = 0
        self._counters[row] = 0

    def _logits(self, last: Tensor, position: Tensor, sound: int, text: int) -> Tensor:
        rows = len(last)
        text_bias = self._sound_bias.new_zeros(rows, text).masked_fill(
            self._numbers[:text] > position, -math.inf
        )

        def to_text(number: int, queries: Tensor, new: Tensor) -> Tensor:
            cache = self._text_cache[number, :, :rows]
            cache.scatter_(3, position[None, :, :, None, None].expand_as(new), new)
            return attend(queries, cache[..., :text, :], text_bias[:, None, None])

        def to_sound(number: int, queries: Tensor) -> Tensor:
            cache = self._sound_cache[number, :, :rows, :, :sound]
            return attend(queries, cache, self._sound_bias[:rows, ..., :sound])

        return self._network.logits(self._network.decode(last, position, to_text, to_sound)[:, 0])

    def _apply_rules(
        self, logits: Tensor, written: Tensor, last: Tensor, before: Tensor, latest: Tensor
    ) -> Tensor:
        """Those of `Search`: text stands between two timestamps, and time never runs backwards."""
        vocabulary = self._vocabulary
        stamps, size, numbers = vocabulary.first_timestamp, vocabulary.size, self._numbers[: vocabulary.size]
        is_first, is_in_text = written <= 0, last < stamps
        has_opened = ~is_in_text & ((written == 1) | (before >= stamps))
        has_closed = ~is_in_text & ~has_opened
        lowest = (has_closed * vocabulary.end).masked_fill(is_first, stamps)
        lowest_stamp = (latest + is_in_text).masked_fill(has_opened, size).masked_fill(is_first, stamps)
        highest = torch.full_like(last, size).masked_fill(is_first, stamps + LATEST_FIRST_TIMESTAMP)
        logits = logits.masked_fill(self._is_suppressed | (numbers < lowest), -math.inf)
        words, times = logits[:, :stamps], logits[:, stamps:]
        times.masked_fill_((numbers[stamps:] < lowest_stamp) | (numbers[stamps:] > highest), -math.inf)
        words.masked_fill_(times.logsumexp(1, keepdim=True) > words.amax(1, keepdim=True), -math.inf)
        return logits

    def _prefill(self, index: Tensor, length: int, sound: int) -> None:
        """The context before the start token, all at once. The steps overwrite what lies past a shorter one."""

        def to_text(number: int, queries: Tensor, new: Tensor) -> Tensor:
            self._text_cache[number][:, index, :, :length] = new
            return attend(queries, new, is_causal=True)

        def to_sound(number: int, queries: Tensor) -> Tensor:
            cache = self._sound_cache[number][:, index, :, :sound]
            return attend(queries, cache, self._sound_bias[index, ..., :sound])

        self._network.decode(self._tokens[index, :length], self._numbers[:length], to_text, to_sound)
