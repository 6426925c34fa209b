"""A text as words, runs of digits and signs, and what the finders report of it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from speechfleet.contract.requests import Redaction

HAN_DIGITS = dict(zip("〇零一幺二三四五六七八九", "001123456789", strict=True))
_LETTER = rf"(?:(?![{''.join(HAN_DIGITS)}])[^\W\d_])"
_TOKEN = re.compile(rf"\d+(?:[.,:/-]\d+)*|{_LETTER}+(?:['’]{_LETTER}+)*|[{''.join(HAN_DIGITS)}$€£¥₹%+@]")


@dataclass(frozen=True)
class Token:
    start: int
    end: int
    written: str
    #: In lower case.
    word: str


@dataclass(frozen=True)
class Finding:
    start: int
    end: int
    #: All that it could be, the likeliest first.
    kinds: Sequence[Redaction]


def tokenize(text: str) -> list[Token]:
    return [Token(*each.span(), each[0], each[0].lower().replace("’", "'")) for each in _TOKEN.finditer(text)]


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


HESITATIONS = word_set("uh um er erm ah eh hmm mm dash hyphen space の")
ZEROS = word_set("oh o")
#: What either side says while a number is read out.
FILLERS = HESITATIONS | word_set(
    """and then okay ok yes yeah yep right alright all sure sorry huh mhm hm got it go ahead on next is it's that's
    followed by the thanks thank you please hold hang wait let me see so oh"""
)
