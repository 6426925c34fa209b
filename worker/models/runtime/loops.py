"""Telling when the decoder has fallen into repeating itself."""

import itertools
from collections.abc import Sequence

_MAX_PHRASE_TOKENS = 40
#: People do repeat a word a few times, so a loop needs both several copies and many tokens.
_MIN_COPIES = 4
_MIN_TOKENS = 32


def ends_in_loop(tokens: Sequence[int], first_special: int) -> bool:
    if len(tokens) < _MIN_TOKENS:
        return False
    return _loop_period([token for token in tokens if token < first_special]) > 0


def before_loop(tokens: Sequence[int], first_special: int) -> list[int] | None:
    """The tokens up to the end of a loop's first copy, or None if they hold no loop."""
    indices = [index for index, token in enumerate(tokens) if token < first_special]
    text = [tokens[index] for index in indices]
    # A cheap test that rules out most texts: a loop repeats many pairs of adjacent tokens, and normal text few.
    if len(text) - len(set(itertools.pairwise(text))) < _MIN_TOKENS - _MIN_TOKENS // _MIN_COPIES:
        return None
    for end in range(_MIN_TOKENS, len(text) + 1):
        if period := _loop_period(text[:end]):
            return list(tokens[: indices[end - _min_loop_length(period) + period - 1] + 1])
    return None


def _min_loop_length(period: int) -> int:
    """The number of tokens that must repeat with this period to count as a loop."""
    return max(_MIN_TOKENS, _MIN_COPIES * period)


def _loop_period(text: list[int]) -> int:
    """The length of the phrase that repeats at the end of `text`, or 0 if the text doesn't end in a loop."""
    for period in range(1, min(_MAX_PHRASE_TOKENS, len(text) // _MIN_COPIES) + 1):
        if text[-1] == text[-1 - period]:
            length = _min_loop_length(period)
            if length <= len(text) and text[-length:-period] == text[period - length :]:
                return period
    return 0
