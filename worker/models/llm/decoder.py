"""Continuous batching for a chat model: answers share a KV cache, and join and leave it between two tokens.

The cache is padded on the left, with a mask and each row's own positions, as in transformers' own batches.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache

from speechfleet.worker.models.runtime.torch_layers import inference

#: A prompt is read this many tokens at a time, so that a long one doesn't stall the answers that are being written.
_PROMPT_TOKENS = 512
#: Rows share a cache while its padding is at most their own length, and this much more.
_FREE_PADDING = 2048


@dataclass(eq=False)
class Row:
    """One attempt at an answer."""

    #: The prompt and the answer so far, as a batch of one.
    tokens: Tensor
    processors: Any
    is_sampled: bool
    #: What transformers gives the model beside the tokens. None for a row that can share a cache.
    inputs: dict[str, Any] | None
    has_begun: bool = False

    def choose(self, logits: Tensor) -> Tensor:
        scores = self.processors(self.tokens, logits[None].float())
        token = scores.softmax(1).multinomial(1) if self.is_sampled else scores.argmax(1, keepdim=True)
        self.tokens = torch.cat([self.tokens, token], dim=1)
        return token


@dataclass(eq=False)
class _Batch:
    rows: list[Row]
    cache: Any = field(default_factory=DynamicCache)

    @property
    def lengths(self) -> list[int]:
        """In the cache, which lacks each row's last token."""
        return [row.tokens.shape[1] - 1 for row in self.rows]

    def has_room(self, other: "_Batch") -> bool:
        lengths = self.lengths + other.lengths
        return len(lengths) * max(lengths) <= 2 * sum(lengths) + _FREE_PADDING

    def join(self, other: "_Batch") -> None:
        self.rows += other.rows
        width = max(self.lengths)
        for layers in zip(self.cache.layers, other.cache.layers, strict=True):
            for name in ("keys", "values"):
                both = (getattr(layer, name) for layer in layers)
                padded = [functional.pad(each, (0, 0, width - each.shape[2], 0)) for each in both]
                setattr(layers[0], name, torch.cat(padded))

    def keep(self, rows: Sequence[Row]) -> None:
        kept = [at for at, row in enumerate(self.rows) if row in rows]
        has_shrunk, self.rows = 0 < len(kept) < len(self.rows), [self.rows[at] for at in kept]
        for layer in self.cache.layers if has_shrunk else ():
            width = max(self.lengths)
            layer.keys, layer.values = layer.keys[kept, :, -width:], layer.values[kept, :, -width:]


class Decoder:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._batches: list[_Batch] = []
        #: The rows whose prompts are being read, each in a batch of its own.
        self._reading: dict[Row, _Batch] = {}

    @inference()
    def step(self, rows: Sequence[Row]) -> dict[Row, int]:
        """The next token of each row whose prompt has been read. Rows that are given no more have left."""
        self.keep(rows)
        logits = {row: self._alone(row, row.inputs) for row in rows if row.inputs is not None}
        for batch in self._batches:
            logits.update(zip(batch.rows, self._together(batch), strict=True))
        self._reading |= {
            row: _Batch([row]) for row in rows if row not in logits and row not in self._reading
        }
        logits |= self._read_prompts()
        chosen = [row.choose(own) for row, own in logits.items()]
        for batch in [self._reading.pop(row) for row in logits if row in self._reading]:
            if other := next((each for each in self._batches if each.has_room(batch)), None):
                other.join(batch)
            else:
                self._batches.append(batch)
        return dict(zip(logits, torch.cat(chosen)[:, 0].tolist(), strict=True)) if chosen else {}

    @inference()
    def keep(self, rows: Sequence[Row]) -> None:
        """Free the caches of all other rows."""
        for batch in self._batches:
            batch.keep(rows)
        self._batches = [batch for batch in self._batches if batch.rows]
        self._reading = {row: batch for row, batch in self._reading.items() if row in rows}

    def _together(self, batch: _Batch) -> Tensor:
        tokens, lengths = torch.cat([row.tokens[:, -1:] for row in batch.rows]), batch.lengths
        positions, mask = torch.tensor(lengths, device=tokens.device)[:, None], None
        if min(lengths) < (width := max(lengths)):
            mask = torch.arange(width + 1, device=tokens.device) >= width - positions
        return self._forward(tokens, batch.cache, position_ids=positions, attention_mask=mask)

    def _read_prompts(self) -> dict[Row, Tensor]:
        """The logits of those that have been read to their end. The shortest go first."""
        finished, budget = {}, _PROMPT_TOKENS
        for row, batch in sorted(self._reading.items(), key=lambda each: each[0].tokens.shape[1]):
            start = batch.cache.get_seq_length()
            logits = self._forward(tokens := row.tokens[:, start : start + _PROMPT_TOKENS], batch.cache)
            if start + _PROMPT_TOKENS >= row.tokens.shape[1]:
                finished[row] = logits[0]
            if (budget := budget - tokens.shape[1]) <= 0:
                break
        return finished

    def _forward(self, tokens: Tensor, cache: Any, **inputs: Any) -> Tensor:
        return self._model(tokens, cache=cache, use_cache=True, logits_to_keep=1, **inputs).logits[:, -1]

    def _alone(self, row: Row, inputs: dict[str, Any]) -> Tensor:
        """One turn of the loop in transformers' `generate`, which suits any model, with or without its cache."""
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
