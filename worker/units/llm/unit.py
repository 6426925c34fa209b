"""The unit: one prompt at a time, in as many attempts as its cache policy allows."""

import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import transformers

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import LlmSettings
from speechfleet.contract.requests import GenerateRequest
from speechfleet.contract.results import Attempt, Generation, JobWarning
from speechfleet.worker.residency.faults import OutOfMemory, attempt
from speechfleet.worker.units.base import Live, LoadContext, Output, Unit
from speechfleet.worker.units.llm.answer import Answer, Ending, Step
from speechfleet.worker.units.llm.attempts import Plan, plan_attempts
from speechfleet.worker.units.llm.chat import Chat
from speechfleet.worker.units.llm.network import Network, is_greedy
from speechfleet.worker.units.pretrained import begin_loading

_MOST_ERROR_CHARACTERS = 500


@dataclass
class Question(Live[Step]):
    request: GenerateRequest
    prompt: list[int]
    #: The new tokens that the model's context has room for.
    room: int
    answer: Answer


class LlmUnit(Unit[GenerateRequest, None, Question, Step]):
    overlaps = False
    value_type = Step

    def __init__(self, settings: LlmSettings, context: LoadContext) -> None:
        self._settings, self._make_room = settings, context.make_room
        folder = begin_loading(settings, context)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.network = Network(folder, context.device, settings.dtype, tokenizer.eos_token_id)
        self._chat = Chat(tokenizer, continues=self.network.continues)
        # A missing library or a broken template shows only when the model runs.
        self.network.warm_up(self._chat.encode("Hi", None)[0][-4:])

    def prepare(self, request: GenerateRequest, part: None, done: Sequence[Step]) -> Iterator[Question]:
        if not (done and done[-1].ending):
            prompt, opening = self._chat.encode(request.prompt, request.system)
            yield Question(
                request, prompt, self._room(request, len(prompt)), Answer(self._chat, opening, done)
            )

    def decode(self, pieces: Sequence[Question]) -> list[Output[Step]]:
        return [self._answer(question) for question in pieces]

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
        limit = self.network.limit or sys.maxsize
        if cap and cap < min(count, limit):
            reason = f"context_hard_cap is {cap}"
        elif count >= limit:
            reason = f"{self._settings.model} takes {limit}, its answer included"
        else:
            return limit - count if self.network.continues else limit - 1
        raise FleetError("too_large", f"The prompt has {count} tokens, and {reason}. Shorten or split it.")

    def _answer(self, question: Question) -> Output[Step]:
        def chosen(name: str) -> Any:
            own = getattr(question.request, name)
            return getattr(self._settings, name) if own is None else own

        plans = plan_attempts(
            *map(chosen, ("cache_policy", "prefer_cache", "max_new_tokens", "oom_retry_tokens"))
        )
        answer = question.answer
        self.network.reset_peak()
        # Attempts that failed on another worker, or before a retry, say little of the memory here and now.
        earlier = len(answer.attempts)
        for plan in plans:
            done, failure = self._attempt(question, plan)
            if failure is None:
                return answer.step(1, done, self._ending(question, plan))
            if plan is not plans[-1]:
                self._make_room(failure)
            question.emit(answer.step(len(answer.tokens) / plans[0].max_new_tokens, done))
        tried = "; ".join(
            f"{'with' if each.use_cache else 'without'} the cache, for {each.max_new_tokens} tokens: {each.error}"
            for each in answer.attempts[earlier:]
        )
        raise FleetError(
            "out_of_memory", f"A prompt of {len(question.prompt)} tokens ran out of memory {tried}"
        )

    def _attempt(self, question: Question, plan: Plan) -> tuple[Attempt, OutOfMemory | None]:
        tokens, most = question.answer.tokens, min(plan.max_new_tokens, question.room)
        before, started, failure = len(tokens), time.monotonic(), None

        def on_token(token: int) -> bool:
            # On a GPU the library may learn a token late that it should have stopped.
            if len(tokens) < most and not self._has_ended(tokens):
                tokens.append(token)
            if question.answer.is_due:
                self.network.memory()
                question.emit(question.answer.step(len(tokens) / most))
            return self._has_ended(tokens)

        if before < most and not self._has_ended(tokens):
            arguments = (
                question.request,
                question.prompt,
                list(tokens),
                most - before,
                plan.use_cache,
                on_token,
            )
            failure = attempt(lambda: self.network.generate(*arguments))
        done = Attempt(
            use_cache=plan.use_cache,
            max_new_tokens=plan.max_new_tokens,
            new_tokens=len(tokens) - before,
            latency=round(time.monotonic() - started, 4),
            error=failure.cause[:_MOST_ERROR_CHARACTERS] if failure else None,
        )
        return done, failure

    def _has_ended(self, tokens: Sequence[int]) -> bool:
        return bool(tokens) and (tokens[-1] in self.network.ends or self._chat.has_left_turn(tokens))

    def _ending(self, question: Question, plan: Plan) -> Ending:
        tokens = question.answer.tokens
        cause: Literal["tokens", "context"] = "context" if len(tokens) < plan.max_new_tokens else "tokens"
        return Ending(
            text=question.answer.text(whole=True),
            raw_text=self._chat.decode(tokens),
            input_tokens=len(question.prompt),
            cause="model" if self._has_ended(tokens) else cause,
            is_last_resort=plan.is_last_resort,
            memory=self.network.memory(),
        )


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
