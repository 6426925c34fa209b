"""Continuous batching for a chat model: answers share a KV cache, and join and leave it between decode steps.

The cache is padded on the left, with a mask and each row's own positions, as in transformers' own batches.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache

from speechfleet.worker.models.runtime.torch_layers import inference

#: Prompts are prefilled this many tokens at a time, so that a long one doesn't stall the running answers.
_PREFILL_TOKENS = 512
#: Answers are batched in one KV cache only while its padding is at most their total length plus this many tokens.
_EXTRA_PADDING_TOKENS = 2048


@dataclass(eq=False)
class DecodeRow:
    """The decoding state of one attempt at an answer."""

    #: The prompt and the answer so far, as a batch of one.
    tokens: Tensor
    processors: Any
    is_sampled: bool
    #: The model's other inputs, as transformers' `generate` keeps them. None for a row that can share a KV cache.
    inputs: dict[str, Any] | None
    has_begun: bool = False
    #: Rules tokens out. It comes before the processors, or top-k could leave none that is allowed.
    mask: Callable[[Tensor], Tensor] | None = None

    def choose(self, logits: Tensor) -> Tensor:
        """Choose the next token from the logits, and append it to the row."""
        if self.mask:
            logits = self.mask(logits)
        scores = self.processors(self.tokens, logits[None].float())
        token = scores.softmax(1).multinomial(1) if self.is_sampled else scores.argmax(1, keepdim=True)
        self.tokens = torch.cat([self.tokens, token], dim=1)
        return token


@dataclass(eq=False)
class _SharedCache:
    rows: list[DecodeRow]
    cache: Any = field(default_factory=DynamicCache)

    @property
    def lengths(self) -> list[int]:
        """Each row's length in the KV cache. That is one less than its tokens, since the newest is not cached yet."""
        return [row.tokens.shape[1] - 1 for row in self.rows]

    def has_room(self, other: "_SharedCache") -> bool:
        lengths = self.lengths + other.lengths
        return len(lengths) * max(lengths) <= 2 * sum(lengths) + _EXTRA_PADDING_TOKENS

    def join(self, other: "_SharedCache") -> None:
        self.rows += other.rows
        width = max(self.lengths)
        for layers in zip(self.cache.layers, other.cache.layers, strict=True):
            for name in ("keys", "values"):
                both = (getattr(layer, name) for layer in layers)
                padded = [functional.pad(each, (0, 0, width - each.shape[2], 0)) for each in both]
                setattr(layers[0], name, torch.cat(padded))

    def keep(self, rows: Sequence[DecodeRow]) -> None:
        kept = [at for at, row in enumerate(self.rows) if row in rows]
        has_shrunk = 0 < len(kept) < len(self.rows)
        self.rows = [self.rows[at] for at in kept]
        if has_shrunk:
            width = max(self.lengths)
            for layer in self.cache.layers:
                layer.keys = layer.keys[kept, :, -width:]
                layer.values = layer.values[kept, :, -width:]


class ChatDecoder:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._batches: list[_SharedCache] = []
        #: The rows whose prompts are still being prefilled, each with a KV cache of its own.
        self._prefilling: dict[DecodeRow, _SharedCache] = {}

    @inference()
    def decode_step(self, rows: Sequence[DecodeRow]) -> dict[DecodeRow, int]:
        """The next token of each row whose prefill is complete. A row that is left out of `rows` is dropped."""
        self.keep(rows)
        logits = {row: self._decode_alone(row, row.inputs) for row in rows if row.inputs is not None}
        for batch in self._batches:
            logits.update(zip(batch.rows, self._decode_batch(batch), strict=True))
        self._prefilling |= {
            row: _SharedCache([row]) for row in rows if row not in logits and row not in self._prefilling
        }
        logits |= self._prefill()
        chosen = [row.choose(row_logits) for row, row_logits in logits.items()]
        for batch in [self._prefilling.pop(row) for row in logits if row in self._prefilling]:
            if other := next((each for each in self._batches if each.has_room(batch)), None):
                other.join(batch)
            else:
                self._batches.append(batch)
        return dict(zip(logits, torch.cat(chosen)[:, 0].tolist(), strict=True)) if chosen else {}

    @inference()
    def keep(self, rows: Sequence[DecodeRow]) -> None:
        """Free the KV caches of all rows but these."""
        for batch in self._batches:
            batch.keep(rows)
        self._batches = [batch for batch in self._batches if batch.rows]
        self._prefilling = {row: batch for row, batch in self._prefilling.items() if row in rows}

    def _decode_batch(self, batch: _SharedCache) -> Tensor:
        tokens = torch.cat([row.tokens[:, -1:] for row in batch.rows])
        lengths = batch.lengths
        width = max(lengths)
        positions = torch.tensor(lengths, device=tokens.device)[:, None]
        mask = None
        if min(lengths) < width:
            mask = torch.arange(width + 1, device=tokens.device) >= width - positions
        return self._forward(tokens, batch.cache, position_ids=positions, attention_mask=mask)

    def _prefill(self) -> dict[DecodeRow, Tensor]:
        """Prefill the waiting prompts a little further, shortest first. Returns the logits of those that finish."""
        finished = {}
        budget = _PREFILL_TOKENS
        for row, batch in sorted(self._prefilling.items(), key=lambda each: each[0].tokens.shape[1]):
            start = batch.cache.get_seq_length()
            tokens = row.tokens[:, start : start + _PREFILL_TOKENS]
            logits = self._forward(tokens, batch.cache)
            if start + _PREFILL_TOKENS >= row.tokens.shape[1]:
                finished[row] = logits[0]
            budget -= tokens.shape[1]
            if budget <= 0:
                break
        return finished

    def _forward(self, tokens: Tensor, cache: Any, **inputs: Any) -> Tensor:
        return self._model(tokens, cache=cache, use_cache=True, logits_to_keep=1, **inputs).logits[:, -1]

    def _decode_alone(self, row: DecodeRow, inputs: dict[str, Any]) -> Tensor:
        """Run a decode step as transformers' `generate` does, which suits any model, with or without a KV cache."""
        model = self._model
        prepared = model.prepare_inputs_for_generation(
            row.tokens,
            next_sequence_length=1 if row.has_begun and inputs["use_cache"] else None,
            is_first_iteration=not row.has_begun,
            **inputs,
        )
        outputs = model(**prepared, return_dict=True)
        row.inputs = model._update_model_kwargs_for_generation(
            outputs, inputs, model.config.is_encoder_decoder
        )
        row.has_begun = True
        return outputs.logits[0, -1]
