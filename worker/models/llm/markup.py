"""Telling a model's answer from its reasoning and from its template's marks, also while it is being written."""

import re
from collections.abc import Iterable

#: What opens a model's reasoning, and what closes it.
_REASONING = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis": "<|channel|>final",
}
_OTHER_MARKS = ("<|channel|>final", "<|im_start|>assistant", "<|start|>assistant")


class Markup:
    def __init__(self, special: Iterable[str], ends: Iterable[str]) -> None:
        """`special` marks are dropped. At one of `ends`, the model has begun another speaker's turn."""
        self._ends = set(ends)
        marks = {*special, *self._ends, *_REASONING, *_REASONING.values(), *_OTHER_MARKS} - {""}
        self._marks = re.compile(f"({'|'.join(map(re.escape, sorted(marks, key=len, reverse=True)))})")
        self._beginnings = {mark[:length] for mark in marks for length in range(1, len(mark))}
        self._longest = max(map(len, marks))

    @staticmethod
    def left_open(prompt: str) -> str:
        """Some templates open the reasoning themselves. The model's text then follows this."""
        return next((mark for mark in _REASONING if prompt.rstrip().endswith(mark)), "")

    def answer(self, raw: str, *, whole: bool) -> str:
        """Until the text is `whole`, only what no later token can change. It keeps the spaces at its end."""
        if not whole:
            raw = raw.rstrip("\ufffd")  # A character may take several tokens.
            starts = range(max(0, len(raw) - self._longest), len(raw))
            raw = raw[: next((at for at in starts if raw[at:] in self._beginnings), len(raw))]
        runs = self._marks.split(raw)
        kept: list[str] = []
        awaited = None
        for at, run in enumerate(runs):
            if awaited:
                awaited = None if run == awaited else awaited
            elif at % 2 == 0:
                kept.append(run)
            elif run in self._ends:
                break
            elif whole and run in _REASONING and _REASONING[run] not in runs[at:] and "".join(kept).strip():
                kept.append(run)  # An answer that only mentions the mark.
            else:
                awaited = _REASONING.get(run)
        return "".join(kept).lstrip()
