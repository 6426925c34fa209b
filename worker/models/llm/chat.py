"""Turning chat messages into a model's tokens, and its tokens back into text."""

import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from speechfleet.contract.errors import FleetError
from speechfleet.contract.generation import Message
from speechfleet.worker.models.llm.answer_filter import AnswerFilter

#: A model with no chat template has no end-of-message token, so its answer ends where it writes one of these.
_ROLE_PREFIXES = ("\nUser:", "\nSystem:", "\nAssistant:")

#: Chat messages as (role, content) pairs.
_Messages = Sequence[tuple[str, str]]


class ChatTokenizer:
    def __init__(self, tokenizer: Any, *, is_causal: bool) -> None:
        """Without a chat template, a causal model's messages get prefixes like "User:". An encoder-decoder's don't."""
        self._tokenizer = tokenizer
        self._uses_role_prefixes = is_causal and not tokenizer.chat_template
        added = tokenizer.added_tokens_decoder.values()
        special = {*tokenizer.all_special_tokens, *(each.content for each in added if each.special)}
        self.answer_filter = AnswerFilter(special, _ROLE_PREFIXES if self._uses_role_prefixes else ())
        self._special = re.compile("|".join(re.escape(each) for each in special if len(each) > 1) or "(?!)")

    def encode(self, messages: Sequence[Message], *, may_reason: bool = True) -> tuple[list[int], str]:
        """The prompt's tokens, and the reasoning tag that the template leaves open at their end, if any.

        Unless `may_reason`, such a tag is closed, so that the model's first token begins the answer.
        """
        pairs = _merge_roles(
            [(each.role, self._escape_special(each.content)) for each in messages if each.content]
        )
        has_template = bool(self._tokenizer.chat_template)
        if has_template:
            text = self._templated(pairs)
        elif self._uses_role_prefixes:
            text = "".join(f"{role.title()}: {content}\n" for role, content in pairs) + "Assistant:"
        else:
            text = "\n\n".join(content for _, content in pairs).strip()
        reasoning_tag = AnswerFilter.open_reasoning_tag(text) if has_template else ""
        if reasoning_tag and not may_reason:
            text += f"\n{AnswerFilter.closing_tag(reasoning_tag)}\n\n"
            reasoning_tag = ""
        tokens = self._tokenizer(text, add_special_tokens=not has_template, verbose=False)["input_ids"]
        return tokens, reasoning_tag

    def decode(self, tokens: Sequence[int]) -> str:
        # The tokenizer's clean-up of spaces is off, since it would change text that has already been streamed.
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def has_started_next_message(self, tokens: Sequence[int]) -> bool:
        if not self._uses_role_prefixes:
            return False
        tail = self.decode(tokens[-16:])
        return any(prefix in tail for prefix in _ROLE_PREFIXES)

    def _escape_special(self, text: str) -> str:
        """Break up special tokens with a zero-width space, so that a message's text can't end the message."""
        return self._special.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)

    def _templated(self, pairs: _Messages) -> str:
        def render(pairs: _Messages) -> str:
            messages = [{"role": role, "content": content} for role, content in pairs]
            # Thinking is off, since it would use up the tokens that are meant for the answer.
            options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
            return str(self._tokenizer.apply_chat_template(messages, **options))

        # Some templates refuse or drop a system message. Its text is then sent as a user message.
        with suppress(TemplateError):
            text = render(pairs)
            if all(content.strip() in text for role, content in pairs if role == "system"):
                return text
        try:
            return render(
                _merge_roles([("user" if role == "system" else role, each) for role, each in pairs])
            )
        except TemplateError as error:
            raise FleetError(
                "invalid_request", f"The model's template refuses these messages: {error}"
            ) from None


def _merge_roles(pairs: _Messages) -> _Messages:
    """Join consecutive messages of the same role, since many templates require roles to alternate."""
    groups = itertools.groupby(pairs, lambda pair: pair[0])
    return [(role, "\n\n".join(content for _, content in group)) for role, group in groups]
