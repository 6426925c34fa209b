"""From a request to a model's tokens, and from its tokens to text."""

import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from speechfleet.contract.errors import FleetError
from speechfleet.contract.generation import Message
from speechfleet.worker.models.llm.markup import Markup

#: A model without a template knows no end of its turn, and goes on to write the next.
_NEXT_TURNS = ("\nUser:", "\nSystem:", "\nAssistant:")

#: Each has a role and a text.
Turns = Sequence[tuple[str, str]]


class Chat:
    def __init__(self, tokenizer: Any, *, continues: bool) -> None:
        """A model that `continues` its prompt needs turns. One with an encoder only reads it."""
        self._tokenizer = tokenizer
        self._has_turns = continues and not tokenizer.chat_template
        added = tokenizer.added_tokens_decoder.values()
        special = {*tokenizer.all_special_tokens, *(each.content for each in added if each.special)}
        self.markup = Markup(special, _NEXT_TURNS if self._has_turns else ())
        self._steering = re.compile("|".join(re.escape(each) for each in special if len(each) > 1) or "(?!)")

    def encode(self, messages: Sequence[Message]) -> tuple[list[int], str]:
        """The tokens, and the mark of any reasoning that they open."""
        turns = _joined([(each.role, self._as_text(each.content)) for each in messages if each.content])
        if self._tokenizer.chat_template:
            text = self._templated(turns)
        elif self._has_turns:
            text = "".join(f"{role.title()}: {content}\n" for role, content in turns) + "Assistant:"
        else:
            text = "\n\n".join(content for _, content in turns).strip()
        plain = not self._tokenizer.chat_template
        tokens = self._tokenizer(text, add_special_tokens=plain, verbose=False)["input_ids"]
        return tokens, "" if plain else Markup.left_open(text)

    def decode(self, tokens: Sequence[int]) -> str:
        # Tidying the spaces would change text that has been streamed.
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def has_left_turn(self, tokens: Sequence[int]) -> bool:
        return self._has_turns and any(map(self.decode(tokens[-16:]).__contains__, _NEXT_TURNS))

    def _as_text(self, text: str) -> str:
        """A transcript that spells one of the template's marks must not end its own turn."""
        return self._steering.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)

    def _templated(self, turns: Turns) -> str:
        def render(turns: Turns) -> str:
            messages = [{"role": role, "content": content} for role, content in turns]
            # Reasoning would use up the tokens that are meant for the answer.
            options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
            return str(self._tokenizer.apply_chat_template(messages, **options))

        # Some templates refuse a system turn, and some drop it.
        with suppress(TemplateError):
            text = render(turns)
            if all(content.strip() in text for role, content in turns if role == "system"):
                return text
        try:
            return render(_joined([("user" if role == "system" else role, each) for role, each in turns]))
        except TemplateError as error:
            raise FleetError(
                "invalid_request", f"The model's template refuses these messages: {error}"
            ) from None


def _joined(turns: Turns) -> Turns:
    """Many templates take only roles that alternate."""
    runs = itertools.groupby(turns, lambda turn: turn[0])
    return [(role, "\n\n".join(content for _, content in run)) for role, run in runs]
