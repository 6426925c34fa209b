"""Constrained decoding: at each step, llguidance allows only the tokens that keep an answer within its JSON Schema."""

import math
import re
from collections.abc import Sequence
from typing import Any

import llguidance.hf
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor
from torch.nn import functional

from speechfleet.contract.errors import FleetError
from speechfleet.contract.json_schemas import grammar_of
from speechfleet.worker.models.runtime.loops import ends_in_loop

#: Strings may repeat each other, as in a list, so a loop counts only if one string has this many tokens.
_MIN_STRING_TOKENS = 32


class SchemaConstraint:
    """Follows one answer's tokens. It has nothing on the device, so it outlasts an attempt that runs out of memory."""

    def __init__(self, tokenizer: LLTokenizer, schema: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._matcher = LLMatcher(tokenizer, grammar_of(schema), log_level=0)
        self._tokens: list[int] = []
        self._quote = tokenizer.greedy_tokenize('"')[0]
        self._must_close_string = False
        #: Whether a string was closed because the model looped in it, which it would do until its token limit.
        self.has_looped = False

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._tokens.append(token)
        is_looping = ends_in_loop(self._tokens, first_special=self._tokenizer.vocab_size)
        self._must_close_string = is_looping and self._may_close_string()
        self.has_looped |= self._must_close_string

    def mask(self, logits: Tensor) -> Tensor:
        """The logits, with minus infinity for each token that can't come next."""
        bias = bytearray(self._matcher.compute_logit_bias())
        if self._matcher.is_error():
            # The lines after the first quote the answer, which must stay out of an error's message.
            reason = self._matcher.get_error().partition("\n")[0]
            raise FleetError(
                "invalid_request", f"json_schema can't be satisfied, or is too complex: {reason}."
            )
        if self._must_close_string:
            bias = bytearray(len(bias))
            bias[self._quote] = 1
        # Many models have more logits than their tokenizer has tokens.
        allowed = functional.pad(torch.frombuffer(bias, dtype=torch.uint8), (0, logits.shape[-1] - len(bias)))
        return logits.masked_fill(allowed.to(logits.device) == 0, -math.inf)

    def text(self) -> str:
        """The JSON so far, without the end token, or a character of which only the first bytes have come."""
        ends = self._tokenizer.eos_tokens
        written = self._tokenizer.decode_bytes([each for each in self._tokens if each not in ends])
        return written.decode(errors="ignore")

    def _may_close_string(self) -> bool:
        """Whether the latest tokens are all within one string, and the schema lets it end here."""
        if b'"' in self._tokenizer.decode_bytes(self._tokens[-_MIN_STRING_TOKENS:]):
            return False
        unescaped = re.sub(r"\\.", "", self.text())
        is_in_string = unescaped.count('"') % 2 == 1 and not unescaped.endswith("\\")
        return is_in_string and self._matcher.validate_tokens([self._quote]) == 1


def index_vocabulary(tokenizer: Any, end_tokens: Sequence[int]) -> LLTokenizer:
    try:
        return llguidance.hf.from_tokenizer(tokenizer, eos_token=list(dict.fromkeys(end_tokens)) or None)
    except ValueError as error:
        raise FleetError(
            "invalid_request", f"This model's tokenizer can't follow a json_schema: {error}."
        ) from None
