"""The `llm` kind's processor, which tokenises a request's prompt and builds the result from the answer's deltas."""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers

from speechfleet.contract.errors import FleetError
from speechfleet.contract.generation import Message
from speechfleet.contract.json_values import check_json
from speechfleet.contract.kinds import LlmSettings
from speechfleet.contract.limits import MAX_PAYLOAD_BYTES
from speechfleet.contract.requests import GenerateRequest
from speechfleet.contract.results import Generation, JobWarning
from speechfleet.worker.models.base import Output, Processor
from speechfleet.worker.models.llm.answer import AnswerDelta, AnswerEnd
from speechfleet.worker.models.llm.attempts import AttemptPlan, plan_attempts
from speechfleet.worker.models.llm.chat import ChatTokenizer
from speechfleet.worker.models.llm.network import context_limit, is_greedy
from speechfleet.worker.models.pieces import Piece

#: A prompt's batch weight is its tokens plus its answer's, divided by this. The limit on a batch's weight thus bounds
#: the size of its KV caches.
_TOKENS_PER_WEIGHT = 2048
#: An answer counts as this long unless its request has a limit, since few come near the unit's. If many do, the batch
#: is halved when memory runs out.
_TYPICAL_ANSWER_TOKENS = 128


@dataclass(frozen=True, eq=False)
class Prompt:
    """The piece that a job sends to the model. It is run again for each decode step, until its answer is complete."""

    request: GenerateRequest
    tokens: list[int]
    #: The reasoning tag that the template leaves open at the end of the prompt, or "".
    reasoning_tag: str
    #: The number of new tokens that fit in the model's context.
    room: int
    plans: list[AttemptPlan]
    #: The deltas that were saved before the job was put back or retried.
    done: Sequence[AnswerDelta]


@dataclass
class _Uncharged:
    """A job's item. The prompt's tokens count as usage once, with the answer's first delta."""

    prompt_tokens: int


class LlmProcessor(Processor[GenerateRequest, None, _Uncharged, AnswerDelta]):
    value_type = AnswerDelta

    def __init__(self, settings: LlmSettings, folder: Path) -> None:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self._settings = settings
        self._is_causal = not config.is_encoder_decoder
        self.chat = ChatTokenizer(self.tokenizer, is_causal=self._is_causal)
        self.limit = context_limit(config)
        self._model_temperature = _read_temperature(folder)

    def prepare(
        self, request: GenerateRequest, part: None, done: Sequence[AnswerDelta]
    ) -> Iterator[tuple[_Uncharged, Piece]]:
        def chosen(name: str) -> Any:
            requested = getattr(request, name)
            return getattr(self._settings, name) if requested is None else requested

        if not (done and done[-1].ending):
            tokens, reasoning_tag = self.chat.encode(
                _conversation(request), may_reason=request.json_schema is None
            )
            room = self._room(request, len(tokens))
            plans = plan_attempts(
                *map(chosen, ("cache_policy", "prefer_cache", "max_new_tokens", "oom_retry_tokens"))
            )
            answer_tokens = min(request.max_new_tokens or _TYPICAL_ANSWER_TOKENS, room)
            weight = math.ceil((len(tokens) + answer_tokens) / _TOKENS_PER_WEIGHT)
            prompt = Prompt(self._with_temperature(request), tokens, reasoning_tag, room, plans, done)
            yield _Uncharged(0 if done else len(tokens)), Piece(prompt, weight)

    def complete(self, item: _Uncharged, answer: Output[AnswerDelta]) -> Output[AnswerDelta]:
        """Pass the delta on with its usage. The model has decoded its text already, to look for stop strings."""
        tokens = item.prompt_tokens + len(answer.value.tokens)
        item.prompt_tokens = 0
        return replace(answer, used={"tokens": tokens})

    def finalize(self, request: GenerateRequest, part: None, values: Sequence[AnswerDelta]) -> Generation:
        attempts = [delta.attempt for delta in values if delta.attempt]
        ending = values[-1].ending
        assert ending
        count = sum(len(delta.tokens) for delta in values)
        generation = Generation(
            model=self._settings.model,
            warnings=list(_warnings(self._with_temperature(request), ending, count)),
            **ending.model_dump(include={"text", "raw_text", "input_tokens", "memory"}),
            finish_reason="stop" if ending.cause == "model" else "length",
            new_tokens=count,
            use_cache=attempts[-1].use_cache,
            fallback_used=len(attempts) > 1,
            attempts=attempts,
            latency=round(sum(delta.seconds for delta in values), 4),
        )
        # A cut answer has no data even if it parses, as the first digits of a number do.
        if request.json_schema is not None and ending.cause == "model":
            generation.data = _parse_answer(ending.text)
        return generation

    def _with_temperature(self, request: GenerateRequest) -> GenerateRequest:
        if request.model_sampling and request.temperature is None:
            return request.model_copy(update={"temperature": self._model_temperature})
        return request

    def _room(self, request: GenerateRequest, count: int) -> int:
        cap = min(filter(None, (self._settings.context_hard_cap, request.context_hard_cap)), default=None)
        limit = self.limit or sys.maxsize
        if cap and cap < min(count, limit):
            reason = f"context_hard_cap is {cap}"
        elif count >= limit:
            reason = f"{self._settings.model} takes {limit}, its answer included"
        else:
            return limit - count if self._is_causal else limit - 1
        raise FleetError("too_large", f"The prompt has {count} tokens, and {reason}. Shorten or split it.")


def _conversation(request: GenerateRequest) -> list[Message]:
    """The request's messages. A schema joins the system message, since its names and descriptions say what is asked."""
    messages = request.conversation
    if request.json_schema is None:
        return messages
    if request.json_schema == {"type": "object"}:
        # Shown this schema, a small model answers with the schema itself.
        wanted = "a JSON object."
    else:
        wanted = f"JSON that fits this JSON Schema: {json.dumps(request.json_schema, ensure_ascii=False)}"
    instruction = Message(role="system", content=f"Answer with {wanted}")
    at = 1 if messages[0].role == "system" else 0
    return [*messages[:at], instruction, *messages[at:]]


def _parse_answer(text: str) -> Any:
    """JSON's grammar allows what a result can't hold, such as the number 1e999 or lists within a thousand lists."""
    try:
        data = json.loads(text)
        check_json(data, "it", MAX_PAYLOAD_BYTES)
    except (ValueError, RecursionError) as error:
        raise FleetError("unit_failed", f"The answer can't be used as data: {error}.") from None
    return data


def _read_temperature(folder: Path) -> float | None:
    """The temperature at which the model's makers have it sample, or None if they have it decode greedily."""
    if not (folder / transformers.utils.GENERATION_CONFIG_NAME).exists():
        return None
    config = transformers.GenerationConfig.from_pretrained(folder)
    if not config.do_sample:
        return None
    return 1.0 if config.temperature is None else float(config.temperature)


def _warnings(request: GenerateRequest, ending: AnswerEnd, count: int) -> Iterator[JobWarning]:
    is_data_missing = request.json_schema is not None and ending.cause != "model"
    loss = " Its JSON is incomplete, so the result has no data." if is_data_missing else ""
    if ending.is_last_resort:
        message = f"The answer's length was limited after two out-of-memory errors. It has {count} tokens."
        yield JobWarning(code="cut_for_memory", message=message + loss)
    elif ending.cause != "model":
        advice = "Raise max_new_tokens." if ending.cause == "tokens" else "The model's context is full."
        yield JobWarning(code="text_cut", message=f"The answer was cut after {count} tokens.{loss} {advice}")
    if ending.has_looped:
        message = "The model kept repeating itself in a string, which was ended there."
        yield JobWarning(code="unreliable_text", message=message)
    if request.json_schema is not None and request.stop:
        yield JobWarning(code="option_ignored", message="stop has no effect with a json_schema.")
    if not ending.text:
        yield JobWarning(code="empty_text", message="The model gave no answer. raw_text has what it wrote.")
    if request.top_p is not None and is_greedy(request):
        yield JobWarning(code="option_ignored", message="top_p has no effect without a temperature.")
