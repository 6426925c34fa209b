"""Turning a model's findings, which are fragments of words, into spans of whole words."""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import regex

from speechfleet.contract.words import word_spans

#: A span without the punctuation around it, or the ending of a possessive.
_CORE = regex.compile(
    r"[\p{L}\p{N}](?:.*?[\p{L}\p{M}\p{N}])??(?=(?:['’]s)?[^\p{L}\p{M}\p{N}]*$)", regex.DOTALL
)


class Entity(NamedTuple):
    """A span of characters that a model takes for a `name`, an `address`, a `secret`, a `birth_date` or any `date`."""

    start: int
    end: int
    kind: str


def whole_words(text: str, entities: Sequence[Entity]) -> Iterator[Entity]:
    """Widen each entity to the words that it touches, and join the neighbouring words of one kind."""
    words = word_spans(text)
    ends = [end for _, end in words]
    kinds: dict[int, str] = {}
    for entity in entities:
        at = bisect.bisect_right(ends, entity.start)
        while at < len(words) and words[at][0] < entity.end:
            kinds.setdefault(at, entity.kind)
            at += 1
    runs: list[Entity] = []
    for at, kind in sorted(kinds.items()):
        start, end = words[at]
        if kinds.get(at - 1) == kind:
            start = runs.pop().start
        runs.append(Entity(start, end, kind))
    for run in runs:
        if core := _CORE.search(text, run.start, run.end):
            yield Entity(core.start(), core.end(), run.kind)
