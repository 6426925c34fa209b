"""The `llm` kind's model, which generates several answers at once and retries each as its cache policy allows."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Literal
from weakref import WeakKeyDictionary

from llguidance import LLTokenizer

from speechfleet.contract.errors import FleetError
from speechfleet.contract.generation import Message
from speechfleet.contract.kinds import LlmSettings
from speechfleet.contract.requests import GenerateRequest
from speechfleet.contract.results import Attempt
from speechfleet.worker.models.base import LoadContext, Model, Output
from speechfleet.worker.models.llm.answer import AnswerDelta, AnswerEnd, PartialAnswer, PartialJsonAnswer
from speechfleet.worker.models.llm.attempts import AttemptPlan
from speechfleet.worker.models.llm.constraint import SchemaConstraint, index_vocabulary
from speechfleet.worker.models.llm.decoder import ChatDecoder, DecodeRow
from speechfleet.worker.models.llm.network import LlmNetwork
from speechfleet.worker.models.llm.processor import LlmProcessor, Prompt
from speechfleet.worker.models.pieces import Interim
from speechfleet.worker.models.runtime.pretrained import begin_loading
from speechfleet.worker.residency.faults import OutOfMemory, attempt

_MAX_ERROR_CHARACTERS = 500
_CPU_BATCH_SIZE = 8
_GPU_BATCH_SIZE = 32


@dataclass(eq=False)
class PromptState:
    """What the model keeps for one prompt between decode steps."""

    request: GenerateRequest
    prompt: list[int]
    #: The number of new tokens that fit in the model's context.
    room: int
    answer: PartialAnswer
    #: The attempt that is running, and those that may follow it.
    plans: list[AttemptPlan]
    #: The attempts that ran out of memory on this worker, without any from workers that had the job before.
    failed: list[Attempt] = field(default_factory=list)
    #: When the running attempt began, and how many tokens the answer had then.
    began: tuple[float, int] | None = None
    #: The deltas that have not been passed to the job yet.
    outputs: list[Output[AnswerDelta]] = field(default_factory=list)
    is_done: bool = False

    @property
    def max_tokens(self) -> int:
        return min(self.plans[0].max_new_tokens, self.room)

    @property
    def progress(self) -> float:
        return len(self.answer.tokens) / self.max_tokens

    def next_answer(self) -> Output[AnswerDelta] | Interim:
        if self.is_done and len(self.outputs) == 1:
            return self.outputs[0]
        return Interim(self.outputs.pop(0) if self.outputs else None)


class LlmModel(Model[Prompt, Output[AnswerDelta] | Interim]):
    processor: LlmProcessor
    runs_decode_steps = True

    def __init__(self, settings: LlmSettings, context: LoadContext) -> None:
        folder = begin_loading(settings, context)
        super().__init__(partial(LlmProcessor, settings, folder))
        self._chat = self.processor.chat
        self._make_room = context.make_room
        self.network = LlmNetwork(
            folder, context.device, settings.dtype, self.processor.tokenizer.eos_token_id
        )
        #: Each prompt's state, which is kept until the prompt is freed, so that an answer can skip batches and resume.
        self._states = WeakKeyDictionary[Prompt, PromptState]()
        self._decoder = ChatDecoder(self.network.model)
        self._rows: dict[PromptState, DecodeRow] = {}
        if self.network.shares_cache:
            self.batch_size = _GPU_BATCH_SIZE if context.device.startswith("cuda") else _CPU_BATCH_SIZE
        # Warm up now, so that a missing library or a broken template fails the load and not the first job.
        self.network.warm_up(self._chat.encode([Message(role="user", content="Hi")])[0][-4:])

    def run(self, inputs: Sequence[Prompt]) -> list[Output[AnswerDelta] | Interim]:
        states = list(map(self._state_of, inputs))
        unfinished = [each for each in states if not each.is_done]
        # An answer moves on to its next attempt only if it ran out of memory alone. With several answers, the error
        # goes to the batcher, which halves the batch.
        if len(unfinished) != 1:
            self._advance(unfinished)
        elif failure := attempt(lambda: self._advance(unfinished)):
            self._try_again(unfinished[0], failure)
        return [each.next_answer() for each in states]

    def _state_of(self, prompt: Prompt) -> PromptState:
        if prompt not in self._states:
            answer = self._answer_to(prompt)
            self._states[prompt] = PromptState(
                prompt.request, prompt.tokens, prompt.room, answer, prompt.plans
            )
        return self._states[prompt]

    def _answer_to(self, prompt: Prompt) -> PartialAnswer:
        schema = prompt.request.json_schema
        if schema is None:
            return PartialAnswer(self._chat, prompt.reasoning_tag, prompt.request.stop, prompt.done)
        return PartialJsonAnswer(self._chat, SchemaConstraint(self._vocabulary, schema), prompt.done)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        """Indexing it takes up to a second, so that waits for the first schema."""
        return index_vocabulary(self.processor.tokenizer, self.network.end_tokens)

    def _advance(self, states: Sequence[PromptState]) -> None:
        if states and not any(each.began or each.failed for each in states):
            self.network.reset_peak()
        for state in states:
            state.began = state.began or (time.monotonic(), len(state.answer.tokens))
        # Finish any answer that has enough tokens before it starts, as after a resume or a retry with a lower limit.
        running = [each for each in states if each in self._rows or not self._finish(each)]
        try:
            self._rows = {each: self._rows.get(each) or self._begin(each) for each in running}
            tokens = self._decoder.decode_step(list(self._rows.values()))
        except BaseException:
            self._rows = {}
            self._decoder.keep([])
            raise
        for state, row in self._rows.items():
            if row in tokens:
                state.answer.append(tokens[row])
                if not self._finish(state) and state.answer.is_due:
                    # Sample the memory in use, since only CUDA tracks its peak by itself.
                    self.network.memory()
                    state.outputs.append(state.answer.take_delta(state.progress))

    def _begin(self, state: PromptState) -> DecodeRow:
        tokens = state.answer.tokens
        remaining = state.max_tokens - len(tokens)
        row = self.network.begin(state.request, state.prompt, tokens, remaining, state.plans[0].use_cache)
        if isinstance(state.answer, PartialJsonAnswer):
            row.mask = state.answer.constraint.mask
        return row

    def _finish(self, state: PromptState) -> bool:
        """End the answer if it is complete, and return whether it is."""
        answer = state.answer
        tokens = answer.tokens
        plan = state.plans[0]
        has_ended = bool(tokens) and tokens[-1] in self.network.end_tokens
        is_last = has_ended or len(tokens) >= state.max_tokens
        has_ended = has_ended or answer.has_ended(is_final=is_last)
        if has_ended or is_last:
            cut: Literal["tokens", "context"] = "context" if len(tokens) < plan.max_new_tokens else "tokens"
            ending = AnswerEnd(
                text=answer.text(is_final=True),
                raw_text=self._chat.decode(tokens),
                input_tokens=len(state.prompt),
                cause="model" if has_ended else cut,
                is_last_resort=plan.is_last_resort,
                memory=self.network.memory(),
                has_looped=isinstance(answer, PartialJsonAnswer) and answer.constraint.has_looped,
            )
            state.outputs.append(answer.take_delta(1, _attempt_report(state, None), ending))
            state.is_done = True
        return state.is_done

    def _try_again(self, state: PromptState, failure: OutOfMemory) -> None:
        report = _attempt_report(state, failure)
        state.failed.append(report)
        state.outputs.append(state.answer.take_delta(state.progress, report))
        state.plans = state.plans[1:]
        state.began = None
        if not state.plans:
            tried = "; ".join(
                f"{'with' if each.use_cache else 'without'} the cache, for {each.max_new_tokens} tokens: {each.error}"
                for each in state.failed
            )
            raise FleetError(
                "out_of_memory",
                f"Every attempt at a prompt of {len(state.prompt)} tokens hit out-of-memory: {tried}",
            )
        self._make_room(failure)


def _attempt_report(state: PromptState, failure: OutOfMemory | None) -> Attempt:
    assert state.began
    started, before = state.began
    plan = state.plans[0]
    return Attempt(
        use_cache=plan.use_cache,
        max_new_tokens=plan.max_new_tokens,
        new_tokens=len(state.answer.tokens) - before,
        latency=round(time.monotonic() - started, 4),
        error=failure.cause[:_MAX_ERROR_CHARACTERS] if failure else None,
    )
