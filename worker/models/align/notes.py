"""The parts of a script that may not be spoken: speakers' labels, and notes in brackets."""

import bisect
import re
from collections.abc import Sequence
from dataclasses import dataclass

from speechfleet.contract.words import Span

_NOTE = re.compile(r"\[[^\[\]]{1,200}\]|\([^()]{1,200}\)|\{[^{}]{1,200}\}|<[^<>]{1,200}>|\*[^*\n]{1,60}\*")
_NAME = r"[^\W\d][\w.'’-]{0,30}(?: [\w.'’-]{1,30}){0,3}"
#: At the start of a line, a sentence or a note's end.
_LABEL = re.compile(
    rf"(?:^|(?<=[.!?…\])\"”])\s+)[ \t>*-]*({_NAME}(?: ?\([^()\n]{{1,40}}\))?\**:\**)(?=\s)", re.MULTILINE
)


@dataclass(frozen=True)
class Note:
    #: Its words, by their numbers.
    words: range
    is_label: bool


def find_notes(text: str, spans: Sequence[Span]) -> list[Note]:
    """`spans` are the text's words."""
    starts, ends = [start for start, _ in spans], [end for _, end in spans]
    found = [(*each.span(1), True) for each in _LABEL.finditer(text)]
    found += [(*each.span(), False) for each in _NOTE.finditer(text)]
    notes: list[Note] = []
    for start, end, is_label in sorted(found):
        words = range(bisect.bisect_right(ends, start), bisect.bisect_left(starts, end))
        if words and not (notes and words.start < notes[-1].words.stop):
            notes.append(Note(words, is_label))
    return notes
