"""Finding the fragments of numbers in an utterance that was cut from longer speech, as live audio is.

The rest of such a number is still to come, or has been redacted already. So its length says nothing about its kind.
"""

import re
from collections.abc import Iterator, Sequence
from typing import get_args

from speechfleet.contract.requests import Redaction
from speechfleet.worker.text.redaction.cues import NumberCue
from speechfleet.worker.text.redaction.numbers import CURRENCIES, Number, group_numbers
from speechfleet.worker.text.redaction.tokens import DIGIT_HOMOPHONES, FILLERS, ZEROS, Detection, TextToken

_BETWEEN_GROUPS = FILLERS | CURRENCIES | DIGIT_HOMOPHONES.keys()
_KINDS: list[Redaction] = ["digits", "card", "phone", "ssn", "iban"]
_LABEL = re.compile("|".join(get_args(Redaction)).upper())
#: This many digits are taken for a group of a longer number wherever one may begin or end.
_MIN_GROUP_DIGITS = 3
#: A number may go on within this many tokens of a label, as after "wait, where are my glasses".
_MAX_INTERRUPTION_TOKENS = 20


def find_fragments(
    tokens: Sequence[TextToken], numbers: Sequence[Number], cues: Sequence[NumberCue | None], offset: int
) -> Iterator[Detection]:
    """The utterance starts at the character `offset`. The tokens before that are the redacted text that precedes it."""
    start = sum(token.start < offset for token in tokens)
    words = [token.word for token in tokens]
    labels = [at for at in range(start) if _is_label(tokens[at])]
    ends = [at + 1 for at in labels] + [number.last for number in numbers if number.last <= start]
    previous_end = max(ends, default=None)
    own = [number for number in numbers if number.first >= start]
    for group in group_numbers(own, tokens, _BETWEEN_GROUPS):
        first, last = group[0].first, group[-1].last
        cue = cues[first]
        is_at_start = _BETWEEN_GROUPS.issuperset(words[start:first])
        is_at_end = _BETWEEN_GROUPS.issuperset(words[last:])
        is_continued = previous_end is not None and _BETWEEN_GROUPS.issuperset(words[previous_end:first])
        is_near_label = bool(labels) and first - labels[-1] <= _MAX_INTERRUPTION_TOKENS
        # A recogniser may write a lone group of digits as a price, so there even an amount counts.
        if not (is_at_start and is_at_end and (cue or is_near_label)):
            group = [number for number in group if number.form != "amount"]
        count = sum(len(number.digits) for number in group)
        if count >= _MIN_GROUP_DIGITS:
            is_fragment = is_at_start or is_at_end or is_near_label or cue is not None
        else:
            is_read_out = count > 1 and (is_at_start or len(group) > 1)
            is_fragment = count > 0 and (is_continued or (is_at_end and (is_read_out or cue is not None)))
        if is_fragment:
            yield _detection(group, tokens, start, cue)


def _is_label(token: TextToken) -> bool:
    return token.separator.endswith("[") and bool(_LABEL.fullmatch(token.written))


def _detection(
    group: Sequence[Number], tokens: Sequence[TextToken], start: int, cue: NumberCue | None
) -> Detection:
    first, last = group[0].first, group[-1].last
    if first > start and tokens[first - 1].word in (*ZEROS, "+", "plus"):
        first -= 1
    if last < len(tokens) and tokens[last].word in ZEROS:
        last += 1
    kinds = sorted(_KINDS, key=lambda kind: kind != cue)
    return Detection(tokens[first].start, tokens[last - 1].end, kinds)
