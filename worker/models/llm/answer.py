"""An answer while it is generated. It is saved in deltas, so that a new attempt or another worker can resume it."""

import math
import time
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

from speechfleet.contract.generation import Fragment
from speechfleet.contract.results import Attempt, MemoryUse
from speechfleet.worker.models.base import Output
from speechfleet.worker.models.llm.chat import ChatTokenizer
from speechfleet.worker.models.llm.constraint import SchemaConstraint

#: The min time between two saves of an answer's new tokens. Each is a round trip to Redis, and takes CPU time from the
#: model.
_DELTA_INTERVAL_SECONDS = 0.15


class AnswerEnd(BaseModel):
    text: str
    raw_text: str
    input_tokens: int
    #: What ended the answer: the model or a stop string, `max_new_tokens`, or the model's context length.
    cause: Literal["model", "tokens", "context"]
    is_last_resort: bool
    memory: MemoryUse
    #: See `SchemaConstraint.has_looped`.
    has_looped: bool = False


class AnswerDelta(BaseModel):
    """What an answer has gained since it was last saved. Deltas are stored, so the fields must stay compatible."""

    tokens: list[int]
    seconds: float
    #: The number of characters streamed so far, including this delta's.
    streamed: int
    #: The attempt that ended with this delta, if one did.
    attempt: Attempt | None = None
    #: Set only in an answer's last delta.
    ending: AnswerEnd | None = None


class PartialAnswer:
    def __init__(
        self, chat: ChatTokenizer, reasoning_tag: str, stops: Sequence[str], done: Sequence[AnswerDelta]
    ) -> None:
        self._chat = chat
        self._reasoning_tag = reasoning_tag
        self._stops = stops
        self.tokens = [token for delta in done for token in delta.tokens]
        self.attempts = [delta.attempt for delta in done if delta.attempt]
        self._saved_tokens = len(self.tokens)
        self._streamed = done[-1].streamed if done else 0
        self._last_delta_at = time.monotonic()
        self._due_at = -math.inf

    @property
    def is_due(self) -> bool:
        return time.monotonic() > self._due_at

    def append(self, token: int) -> None:
        self.tokens.append(token)

    def has_ended(self, *, is_final: bool) -> bool:
        """Whether the text itself ends the answer, with no end token."""
        if self._chat.has_started_next_message(self.tokens):
            return True
        if not self._stops:
            return False
        text = self._filtered(is_final=is_final)
        return any(stop in text for stop in self._stops)

    def text(self, *, is_final: bool) -> str:
        """The answer up to the first stop string. Unless `is_final`, an ending that may begin one is cut off too."""
        text = self._filtered(is_final=is_final)
        ends = [text.index(stop) for stop in self._stops if stop in text]
        if not is_final:
            prefixes = (stop[:length] for stop in self._stops for length in range(1, len(stop)))
            ends += [len(text) - len(each) for each in prefixes if text.endswith(each)]
        return text[: min(ends, default=None)].rstrip()

    def _filtered(self, *, is_final: bool) -> str:
        raw = self._reasoning_tag + self._chat.decode(self.tokens)
        return self._chat.answer_filter.answer(raw, is_final=is_final)

    def take_delta(
        self, progress: float, attempt: Attempt | None = None, ending: AnswerEnd | None = None
    ) -> Output[AnswerDelta]:
        """The tokens to save and the text to stream that are new since the last call."""
        text = ending.text if ending else self.text(is_final=False)
        new = text[self._streamed :]
        now = time.monotonic()
        self._streamed += len(new)
        delta = AnswerDelta(
            tokens=self.tokens[self._saved_tokens :],
            seconds=now - self._last_delta_at,
            streamed=self._streamed,
            attempt=attempt,
            ending=ending,
        )
        if attempt:
            self.attempts.append(attempt)
        self._saved_tokens = len(self.tokens)
        self._last_delta_at = now
        self._due_at = now + _DELTA_INTERVAL_SECONDS
        return Output(delta, progress, [Fragment(text=new)] if new else [])


class PartialJsonAnswer(PartialAnswer):
    """An answer under a JSON Schema. It is not filtered or cut at stop strings, since its strings may hold any text."""

    def __init__(
        self, chat: ChatTokenizer, constraint: SchemaConstraint, done: Sequence[AnswerDelta]
    ) -> None:
        super().__init__(chat, "", (), done)
        self.constraint = constraint
        for token in self.tokens:
            constraint.advance(token)

    def append(self, token: int) -> None:
        super().append(token)
        self.constraint.advance(token)

    def has_ended(self, *, is_final: bool) -> bool:
        return self.constraint.is_complete

    def text(self, *, is_final: bool) -> str:
        return self.constraint.text()
