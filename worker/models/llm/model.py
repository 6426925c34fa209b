"""The `llm` kind's model: several answers at once, each in as many attempts as its cache policy allows."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal
from weakref import WeakKeyDictionary

from speechfleet.contract.errors import FleetError
from speechfleet.contract.generation import Message
from speechfleet.contract.kinds import LlmSettings
from speechfleet.contract.requests import GenerateRequest
from speechfleet.contract.results import Attempt
from speechfleet.worker.models.base import LoadContext, Model, Output
from speechfleet.worker.models.llm.answer import Answer, Ending, Step
from speechfleet.worker.models.llm.attempts import Plan
from speechfleet.worker.models.llm.decoder import Decoder, Row
from speechfleet.worker.models.llm.network import Network
from speechfleet.worker.models.llm.processor import LlmProcessor, Prompt
from speechfleet.worker.models.pieces import Interim
from speechfleet.worker.models.runtime.pretrained import begin_loading
from speechfleet.worker.residency.faults import OutOfMemory, attempt

_MAX_ERROR_CHARACTERS = 500
_HOST_BATCH, _GPU_BATCH = 8, 32


@dataclass(eq=False)
class Question:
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
    #: The steps that have not been given to the job yet.
    outputs: list[Output[Step]] = field(default_factory=list)
    is_done: bool = False

    @property
    def max_tokens(self) -> int:
        return min(self.plans[0].max_new_tokens, self.room)

    def next_answer(self) -> Output[Step] | Interim:
        if self.is_done and len(self.outputs) == 1:
            return self.outputs[0]
        return Interim(self.outputs.pop(0) if self.outputs else None)


class LlmModel(Model[Prompt, Output[Step] | Interim]):
    processor: LlmProcessor
    is_stepped = True

    def __init__(self, settings: LlmSettings, context: LoadContext) -> None:
        folder = begin_loading(settings, context)
        super().__init__(partial(LlmProcessor, settings, folder))
        self._chat, self._make_room = self.processor.chat, context.make_room
        self.network = Network(folder, context.device, settings.dtype, self.processor.tokenizer.eos_token_id)
        #: A prompt that sits out some steps goes on from its question.
        self._questions = WeakKeyDictionary[Prompt, Question]()
        self._decoder, self._rows = Decoder(self.network.model), dict[Question, Row]()
        if self.network.shares_cache:
            self.batch_size = _GPU_BATCH if context.device.startswith("cuda") else _HOST_BATCH
        # A missing library or a broken template shows only when the model runs.
        self.network.warm_up(self._chat.encode([Message(role="user", content="Hi")])[0][-4:])

    def run(self, inputs: Sequence[Prompt]) -> list[Output[Step] | Interim]:
        questions = list(map(self._question_for, inputs))
        unfinished = [each for each in questions if not each.is_done]
        # Only a job that runs out of memory alone has failed an attempt. The batcher shrinks a batch.
        if len(unfinished) != 1:
            self._advance(unfinished)
        elif failure := attempt(lambda: self._advance(unfinished)):
            self._try_again(unfinished[0], failure)
        return [each.next_answer() for each in questions]

    def _question_for(self, prompt: Prompt) -> Question:
        if prompt not in self._questions:
            answer = Answer(self._chat, prompt.opening, prompt.request.stop, prompt.done)
            self._questions[prompt] = Question(
                prompt.request, prompt.tokens, prompt.room, answer, prompt.plans
            )
        return self._questions[prompt]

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
                    question.outputs.append(answer.step(len(answer.tokens) / question.max_tokens))

    def _begin(self, question: Question) -> Row:
        tokens, use_cache = question.answer.tokens, question.plans[0].use_cache
        return self.network.begin(
            question.request, question.prompt, tokens, question.max_tokens - len(tokens), use_cache
        )

    def _finish(self, question: Question) -> bool:
        """End the answer, if it is complete."""
        answer, plan, tokens = question.answer, question.plans[0], question.answer.tokens
        has_ended = bool(tokens) and (tokens[-1] in self.network.ends or self._chat.has_left_turn(tokens))
        is_last = has_ended or len(tokens) >= question.max_tokens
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
        question.outputs.append(question.answer.step(len(question.answer.tokens) / question.max_tokens, done))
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
        error=failure.cause[:_MAX_ERROR_CHARACTERS] if failure else None,
    )
