"""Constrained decoding: at each step, llguidance allows only the tokens that keep an answer within its JSON Schema."""

import math
from collections.abc import Sequence
from typing import Any

import llguidance.hf
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor
from torch.nn import functional

from speechfleet.contract.errors import FleetError
from speechfleet.contract.json_schemas import grammar_of


class SchemaConstraint:
    """Follows one answer's tokens. It has nothing on the device, so it outlasts an attempt that runs out of memory."""

    def __init__(self, tokenizer: LLTokenizer, schema: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._matcher = LLMatcher(tokenizer, grammar_of(schema), log_level=0)

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def mask(self, logits: Tensor) -> Tensor:
        """The logits, with minus infinity for each token that can't come next."""
        bias = bytearray(self._matcher.compute_logit_bias())
        if self._matcher.is_error():
            # The lines after the first quote the answer, which must stay out of an error's message.
            reason = self._matcher.get_error().partition("\n")[0]
            raise FleetError(
                "invalid_request", f"json_schema can't be satisfied, or is too complex: {reason}."
            )
        # Many models have more logits than their tokenizer has tokens.
        allowed = functional.pad(torch.frombuffer(bias, dtype=torch.uint8), (0, logits.shape[-1] - len(bias)))
        return logits.masked_fill(allowed.to(logits.device) == 0, -math.inf)

    def decode(self, tokens: Sequence[int]) -> str:
        """The JSON so far, without the end token, or a character of which only the first bytes have come."""
        ends = self._tokenizer.eos_tokens
        return self._tokenizer.decode_bytes([each for each in tokens if each not in ends]).decode(
            errors="ignore"
        )


def index_vocabulary(tokenizer: Any, end_tokens: Sequence[int]) -> LLTokenizer:
    try:
        return llguidance.hf.from_tokenizer(tokenizer, eos_token=list(dict.fromkeys(end_tokens)) or None)
    except ValueError as error:
        raise FleetError(
            "invalid_request", f"This model's tokenizer can't follow a json_schema: {error}."
        ) from None
