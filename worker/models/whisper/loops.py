"""Telling when the decoder has fallen into repeating itself."""

import itertools
from collections.abc import Sequence

_LONGEST_PHRASE = 40
#: People repeat a word a few times, so a loop is both several copies and many tokens.
_MIN_COPIES = 4
_MIN_TOKENS = 32


def ends_in_loop(tokens: Sequence[int], first_special: int) -> bool:
    return (
        len(tokens) >= _MIN_TOKENS and _loop_period([token for token in tokens if token < first_special]) > 0
    )


def before_loop(tokens: Sequence[int], first_special: int) -> list[int] | None:
    """The tokens up to the end of a loop's first copy, or None if they hold no loop."""
    places = [place for place, token in enumerate(tokens) if token < first_special]
    text = [tokens[place] for place in places]
    # All of a loop but its first copy is pairs of tokens that came before. Most texts have too few for one.
    if len(text) - len(set(itertools.pairwise(text))) < _MIN_TOKENS - _MIN_TOKENS // _MIN_COPIES:
        return None
    for end in range(_MIN_TOKENS, len(text) + 1):
        if period := _loop_period(text[:end]):
            return list(tokens[: places[end - _span(period) + period - 1] + 1])
    return None


def _span(period: int) -> int:
    return max(_MIN_TOKENS, _MIN_COPIES * period)


def _loop_period(text: list[int]) -> int:
    for period in range(1, min(_LONGEST_PHRASE, len(text) // _MIN_COPIES) + 1):
        if text[-1] == text[-1 - period]:
            span = _span(period)
            if span <= len(text) and text[-span:-period] == text[period - span :]:
                return period
    return 0
