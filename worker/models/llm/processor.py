"""The `llm` kind's processor: from a request to a prompt's tokens, and from an answer's steps to the result."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import LlmSettings
from speechfleet.contract.requests import GenerateRequest
from speechfleet.contract.results import Generation, JobWarning
from speechfleet.worker.models.base import Output, Processor
from speechfleet.worker.models.llm.answer import Ending, Step
from speechfleet.worker.models.llm.attempts import Plan, plan_attempts
from speechfleet.worker.models.llm.chat import Chat
from speechfleet.worker.models.llm.network import context_limit, is_greedy
from speechfleet.worker.models.pieces import Piece

#: A job weighs one for each so many tokens of its prompt and its longest answer, which bounds the caches' memory.
_TOKENS_A_WEIGHT = 2048


@dataclass(frozen=True, eq=False)
class Prompt:
    """A job for the model."""

    request: GenerateRequest
    tokens: list[int]
    #: The mark of any reasoning that the tokens open.
    opening: str
    #: The new tokens that the model's context has room for.
    room: int
    plans: list[Plan]
    #: The answer so far.
    done: Sequence[Step]


class LlmProcessor(Processor[GenerateRequest, None, None, Step]):
    value_type = Step

    def __init__(self, settings: LlmSettings, folder: Path) -> None:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self._settings, self._continues = settings, not config.is_encoder_decoder
        self.chat = Chat(self.tokenizer, continues=self._continues)
        self.limit = context_limit(config)

    def prepare(
        self, request: GenerateRequest, part: None, done: Sequence[Step]
    ) -> Iterator[tuple[None, Piece]]:
        def chosen(name: str) -> Any:
            own = getattr(request, name)
            return getattr(self._settings, name) if own is None else own

        if not (done and done[-1].ending):
            tokens, opening = self.chat.encode(request.conversation)
            room = self._room(request, len(tokens))
            plans = plan_attempts(
                *map(chosen, ("cache_policy", "prefer_cache", "max_new_tokens", "oom_retry_tokens"))
            )
            weight = math.ceil((len(tokens) + min(plans[0].max_new_tokens, room)) / _TOKENS_A_WEIGHT)
            yield None, Piece(Prompt(request, tokens, opening, room, plans, done), weight)

    def complete(self, item: None, answer: Output[Step]) -> Output[Step]:
        """The model makes the text, since it must look for the stop strings after each token."""
        return answer

    def finalize(self, request: GenerateRequest, part: None, values: Sequence[Step]) -> Generation:
        attempts, ending = [step.attempt for step in values if step.attempt], values[-1].ending
        assert ending
        count = sum(len(step.tokens) for step in values)
        return Generation(
            model=self._settings.model,
            warnings=list(_warnings(request, ending, count)),
            **ending.model_dump(include={"text", "raw_text", "input_tokens", "memory"}),
            finish_reason="stop" if ending.cause == "model" else "length",
            new_tokens=count,
            use_cache=attempts[-1].use_cache,
            fallback_used=len(attempts) > 1,
            attempts=attempts,
            latency=round(sum(step.seconds for step in values), 4),
        )

    def _room(self, request: GenerateRequest, count: int) -> int:
        cap = min(filter(None, (self._settings.context_hard_cap, request.context_hard_cap)), default=None)
        limit = self.limit or sys.maxsize
        if cap and cap < min(count, limit):
            reason = f"context_hard_cap is {cap}"
        elif count >= limit:
            reason = f"{self._settings.model} takes {limit}, its answer included"
        else:
            return limit - count if self._continues else limit - 1
        raise FleetError("too_large", f"The prompt has {count} tokens, and {reason}. Shorten or split it.")


def _warnings(request: GenerateRequest, ending: Ending, count: int) -> Iterator[JobWarning]:
    if ending.is_last_resort:
        message = f"Memory ran out twice, so the answer's room was cut. It has {count} tokens."
        yield JobWarning(code="cut_for_memory", message=message)
    elif ending.cause != "model":
        cure = "Raise max_new_tokens." if ending.cause == "tokens" else "The model's context is full."
        yield JobWarning(code="text_cut", message=f"The answer was cut after {count} tokens. {cure}")
    if not ending.text:
        yield JobWarning(code="empty_text", message="The model gave no answer. raw_text has what it wrote.")
    if request.top_p is not None and is_greedy(request):
        yield JobWarning(code="option_ignored", message="top_p has no effect without a temperature.")
