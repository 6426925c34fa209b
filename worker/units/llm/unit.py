"""The unit: several answers at once, each in as many attempts as its cache policy allows."""

import math
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import transformers

from speechfleet.contract.errors import FleetError
from speechfleet.contract.generation import Message
from speechfleet.contract.kinds import LlmSettings
from speechfleet.contract.requests import GenerateRequest
from speechfleet.contract.results import Attempt, Generation, JobWarning
from speechfleet.worker.residency.faults import OutOfMemory, attempt
from speechfleet.worker.units.base import Live, LoadContext, Output, Unit
from speechfleet.worker.units.llm.answer import Answer, Ending, Step
from speechfleet.worker.units.llm.attempts import Plan, plan_attempts
from speechfleet.worker.units.llm.chat import Chat
from speechfleet.worker.units.llm.decoder import Decoder, Row
from speechfleet.worker.units.llm.network import Network, is_greedy
from speechfleet.worker.units.pretrained import begin_loading

_MOST_ERROR_CHARACTERS = 500
#: A job weighs one for each so many tokens of its prompt and its longest answer, which bounds the caches' memory.
_TOKENS_A_WEIGHT = 2048
_HOST_BATCH, _CARD_BATCH = 8, 32


@dataclass(eq=False)
class Question(Live[Step]):
    request: GenerateRequest
    prompt: list[int]
    #: The new tokens that the model's context has room for.
    room: int
    answer: Answer
    #: The attempt that is running, and those that may follow it.
    plans: list[Plan]
    #: Those that have failed here. Earlier ones, on another worker, say little of the memory here and now.
    failed: list[Attempt] = field(default_factory=list)
    #: When the running attempt began, and the tokens that it began with.
    began: tuple[float, int] | None = None

    @property
    def most_tokens(self) -> int:
        return min(self.plans[0].max_new_tokens, self.room)


class LlmUnit(Unit[GenerateRequest, None, Question, Step]):
    is_stepped = True
    value_type = Step

    def __init__(self, settings: LlmSettings, context: LoadContext) -> None:
        self._settings, self._make_room = settings, context.make_room
        folder = begin_loading(settings, context)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.network = Network(folder, context.device, settings.dtype, tokenizer.eos_token_id)
        self._chat = Chat(tokenizer, continues=self.network.continues)
        self._decoder, self._rows = Decoder(self.network.model), dict[Question, Row]()
        if self.network.shares_cache:
            self.batch_size = _CARD_BATCH if context.device.startswith("cuda") else _HOST_BATCH
        # A missing library or a broken template shows only when the model runs.
        self.network.warm_up(self._chat.encode([Message(role="user", content="Hi")])[0][-4:])

    def prepare(self, request: GenerateRequest, part: None, done: Sequence[Step]) -> Iterator[Question]:
        def chosen(name: str) -> Any:
            own = getattr(request, name)
            return getattr(self._settings, name) if own is None else own

        if not (done and done[-1].ending):
            prompt, opening = self._chat.encode(request.conversation)
            yield Question(
                request,
                prompt,
                self._room(request, len(prompt)),
                Answer(self._chat, opening, request.stop, done),
                plan_attempts(
                    *map(chosen, ("cache_policy", "prefer_cache", "max_new_tokens", "oom_retry_tokens"))
                ),
            )

    def weight(self, piece: Question) -> int:
        return math.ceil((len(piece.prompt) + piece.most_tokens) / _TOKENS_A_WEIGHT)

    def decode(self, pieces: Sequence[Question]) -> list[Output[Step]]:
        # Only a job that runs out of memory alone has failed an attempt. The stage runner shrinks a batch.
        if len(pieces) != 1:
            self._advance(pieces)
        elif failure := attempt(lambda: self._advance(pieces)):
            self._try_again(pieces[0], failure)
        return []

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

    def _advance(self, questions: Sequence[Question]) -> None:
        if questions and not any(each.began or each.failed for each in questions):
            self.network.reset_peak()
        for question in questions:
            question.began = question.began or (time.monotonic(), len(question.answer.tokens))
        # An answer that is resumed, or whose last attempt is short, may need no more tokens.
        writing = [each for each in questions if each in self._rows or not self._finish(each)]
        try:
            self._rows = {each: self._rows.get(each) or self._begin(each) for each in writing}
            tokens = self._decoder.step(list(self._rows.values()))
        except BaseException:
            self._rows = {}
            self._decoder.keep([])
            raise
        for question, row in self._rows.items():
            if row in tokens:
                (answer := question.answer).tokens.append(tokens[row])
                if not self._finish(question) and answer.is_due:
                    self.network.memory()
                    question.outputs.append(answer.step(len(answer.tokens) / question.most_tokens))

    def _begin(self, question: Question) -> Row:
        tokens, use_cache = question.answer.tokens, question.plans[0].use_cache
        return self.network.begin(
            question.request, question.prompt, tokens, question.most_tokens - len(tokens), use_cache
        )

    def _finish(self, question: Question) -> bool:
        """End the answer, if it is complete."""
        answer, plan, tokens = question.answer, question.plans[0], question.answer.tokens
        has_ended = bool(tokens) and (tokens[-1] in self.network.ends or self._chat.has_left_turn(tokens))
        is_last = has_ended or len(tokens) >= question.most_tokens
        has_ended = has_ended or answer.has_stop(whole=is_last)
        if has_ended or is_last:
            cut: Literal["tokens", "context"] = "context" if len(tokens) < plan.max_new_tokens else "tokens"
            ending = Ending(
                text=answer.text(whole=True),
                raw_text=self._chat.decode(tokens),
                input_tokens=len(question.prompt),
                cause="model" if has_ended else cut,
                is_last_resort=plan.is_last_resort,
                memory=self.network.memory(),
            )
            question.outputs.append(answer.step(1, _report(question, None), ending))
            question.is_done = True
        return question.is_done

    def _try_again(self, question: Question, failure: OutOfMemory) -> None:
        question.failed.append(done := _report(question, failure))
        question.outputs.append(
            question.answer.step(len(question.answer.tokens) / question.most_tokens, done)
        )
        question.plans, question.began = question.plans[1:], None
        if not question.plans:
            tried = "; ".join(
                f"{'with' if each.use_cache else 'without'} the cache, for {each.max_new_tokens} tokens: {each.error}"
                for each in question.failed
            )
            raise FleetError(
                "out_of_memory", f"A prompt of {len(question.prompt)} tokens ran out of memory {tried}"
            )
        self._make_room(failure)


def _report(question: Question, failure: OutOfMemory | None) -> Attempt:
    """Of the attempt that ends now."""
    assert question.began
    (started, before), plan = question.began, question.plans[0]
    return Attempt(
        use_cache=plan.use_cache,
        max_new_tokens=plan.max_new_tokens,
        new_tokens=len(question.answer.tokens) - before,
        latency=round(time.monotonic() - started, 4),
        error=failure.cause[:_MOST_ERROR_CHARACTERS] if failure else None,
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
