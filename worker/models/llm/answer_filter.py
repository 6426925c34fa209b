"""Separating a model's answer from its reasoning and its template's tags, even while it is being generated."""

import re
from collections.abc import Iterable

#: The tags that open a model's reasoning, and the tag that closes each.
_REASONING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis": "<|channel|>final",
}
_OTHER_TAGS = ("<|channel|>final", "<|im_start|>assistant", "<|start|>assistant")


class AnswerFilter:
    def __init__(self, special: Iterable[str], ends: Iterable[str]) -> None:
        """`special` has the tokens to drop from an answer, and `ends` the strings at which an answer is cut off."""
        self._ends = set(ends)
        tags = {*special, *self._ends, *_REASONING_TAGS, *_REASONING_TAGS.values(), *_OTHER_TAGS} - {""}
        self._tags = re.compile(f"({'|'.join(map(re.escape, sorted(tags, key=len, reverse=True)))})")
        self._prefixes = {tag[:length] for tag in tags for length in range(1, len(tag))}
        self._longest = max(map(len, tags))

    @staticmethod
    def open_reasoning_tag(prompt: str) -> str:
        """The tag such as `<think>` that ends a prompt, or "". Some chat templates open the model's reasoning."""
        return next((tag for tag in _REASONING_TAGS if prompt.rstrip().endswith(tag)), "")

    @staticmethod
    def closing_tag(reasoning_tag: str) -> str:
        return _REASONING_TAGS[reasoning_tag]

    def answer(self, raw: str, *, is_final: bool) -> str:
        """The model's `raw` text without reasoning or tags, but with any trailing spaces.

        Unless `is_final`, an ending that later tokens could change, such as half a tag, is held back.
        """
        if not is_final:
            # A character of several tokens decodes as U+FFFD until its last token comes, so hold it back.
            raw = raw.rstrip("\ufffd")
            starts = range(max(0, len(raw) - self._longest), len(raw))
            raw = raw[: next((at for at in starts if raw[at:] in self._prefixes), len(raw))]
        fragments = self._tags.split(raw)
        kept: list[str] = []
        closing_tag = None
        for at, fragment in enumerate(fragments):
            if closing_tag:
                if fragment == closing_tag:
                    closing_tag = None
            elif at % 2 == 0:
                kept.append(fragment)
            elif fragment in self._ends:
                break
            elif (
                is_final
                and fragment in _REASONING_TAGS
                and _REASONING_TAGS[fragment] not in fragments[at:]
                and "".join(kept).strip()
            ):
                # An opening tag in mid-answer that is never closed is only a mention of the tag, so it stays.
                kept.append(fragment)
            else:
                closing_tag = _REASONING_TAGS.get(fragment)
        return "".join(kept).lstrip()
