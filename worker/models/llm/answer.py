"""An answer while it is written. It is kept step by step, so that a new attempt or another worker goes on from it."""

import math
import time
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

from speechfleet.contract.generation import Fragment
from speechfleet.contract.results import Attempt, MemoryUse
from speechfleet.worker.models.base import Output
from speechfleet.worker.models.llm.chat import Chat

#: Each step is a round trip to Redis, which takes a core from the model.
_STEP_SECONDS = 0.15


class Ending(BaseModel):
    text: str
    raw_text: str
    input_tokens: int
    #: What ended it: the model or a stop string, `max_new_tokens`, or the model's context.
    cause: Literal["model", "tokens", "context"]
    is_last_resort: bool
    memory: MemoryUse


class Step(BaseModel):
    tokens: list[int]
    seconds: float
    #: The characters that have been streamed, with this step's.
    streamed: int
    #: The attempt that ended with this step, and the answer if that did too.
    attempt: Attempt | None = None
    ending: Ending | None = None


class Answer:
    def __init__(self, chat: Chat, opening: str, stops: Sequence[str], done: Sequence[Step]) -> None:
        self._chat, self._opening, self._stops = chat, opening, stops
        self.tokens = [token for step in done for token in step.tokens]
        self.attempts = [step.attempt for step in done if step.attempt]
        self._kept, self._streamed = len(self.tokens), done[-1].streamed if done else 0
        self._stepped_at, self._due_at = time.monotonic(), -math.inf

    @property
    def is_due(self) -> bool:
        return time.monotonic() > self._due_at

    def text(self, *, whole: bool) -> str:
        """Up to the first stop string. Until it is `whole`, also without what may become one."""
        text = self._written(whole=whole)
        ends = [text.index(stop) for stop in self._stops if stop in text]
        if not whole:
            beginnings = (stop[:length] for stop in self._stops for length in range(1, len(stop)))
            ends += [len(text) - len(each) for each in beginnings if text.endswith(each)]
        return text[: min(ends, default=None)].rstrip()

    def has_stop(self, *, whole: bool) -> bool:
        return bool(self._stops) and any(map(self._written(whole=whole).__contains__, self._stops))

    def _written(self, *, whole: bool) -> str:
        return self._chat.markup.answer(self._opening + self._chat.decode(self.tokens), whole=whole)

    def step(
        self, progress: float, attempt: Attempt | None = None, ending: Ending | None = None
    ) -> Output[Step]:
        """What has come since the last one."""
        new, now = (ending.text if ending else self.text(whole=False))[self._streamed :], time.monotonic()
        self._streamed += len(new)
        step = Step(
            tokens=self.tokens[self._kept :],
            seconds=now - self._stepped_at,
            streamed=self._streamed,
            attempt=attempt,
            ending=ending,
        )
        self.attempts += [attempt] if attempt else []
        self._kept, self._stepped_at, self._due_at = len(self.tokens), now, now + _STEP_SECONDS
        return Output(step, progress, [Fragment(text=new)] if new else [])
