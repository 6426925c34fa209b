"""Finding the annotations in a text to align, which may not be spoken: speaker labels and notes in brackets."""

import bisect
import re
from collections.abc import Sequence
from dataclasses import dataclass

from speechfleet.contract.words import Span

_BRACKETED = re.compile(
    r"\[[^\[\]]{1,200}\]|\([^()]{1,200}\)|\{[^{}]{1,200}\}|<[^<>]{1,200}>|\*[^*\n]{1,60}\*"
)
_NAME = r"[^\W\d][\w.'’-]{0,30}(?: [\w.'’-]{1,30}){0,3}"
#: A speaker label such as "ANN:", at the start of a line, or after a sentence or a closing bracket.
_LABEL = re.compile(
    rf"(?:^|(?<=[.!?…\])\"”])\s+)[ \t>*-]*({_NAME}(?: ?\([^()\n]{{1,40}}\))?\**:\**)(?=\s)", re.MULTILINE
)


@dataclass(frozen=True)
class Annotation:
    #: The indexes of the annotation's words among all the words of the text.
    words: range
    is_label: bool


def find_annotations(text: str, spans: Sequence[Span]) -> list[Annotation]:
    """The annotations in order, without overlaps. `spans` has the position of each word in `text`."""
    starts = [start for start, _ in spans]
    ends = [end for _, end in spans]
    found = [(*each.span(1), True) for each in _LABEL.finditer(text)]
    found += [(*each.span(), False) for each in _BRACKETED.finditer(text)]
    annotations: list[Annotation] = []
    for start, end, is_label in sorted(found):
        words = range(bisect.bisect_right(ends, start), bisect.bisect_left(starts, end))
        if words and not (annotations and words.start < annotations[-1].words.stop):
            annotations.append(Annotation(words, is_label))
    return annotations
