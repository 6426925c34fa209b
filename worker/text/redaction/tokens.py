"""Splitting a transcript into words, digits and signs, and the word lists that redaction's finders share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from speechfleet.contract.requests import Redaction

HAN_DIGITS = dict(zip("〇零一幺二三四五六七八九", "001123456789", strict=True))
_LETTER = rf"(?:(?![{''.join(HAN_DIGITS)}])[^\W\d_])"
_TOKEN = re.compile(rf"\d+(?:[.,:/-]\d+)*|{_LETTER}+(?:['’]{_LETTER}+)*|[{''.join(HAN_DIGITS)}$€£¥₹%+@]")


@dataclass(frozen=True)
class TextToken:
    start: int
    end: int
    written: str
    #: The written form in lower case, with a plain apostrophe.
    word: str


@dataclass(frozen=True)
class Detection:
    """A span of characters that holds personal data."""

    start: int
    end: int
    #: Every kind of data that the span could be, likeliest first.
    kinds: Sequence[Redaction]


def tokenize(text: str) -> list[TextToken]:
    return [
        TextToken(*each.span(), each[0], each[0].lower().replace("’", "'")) for each in _TOKEN.finditer(text)
    ]


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


HESITATIONS = word_set("uh um er erm ah eh hmm mm dash hyphen space の")
ZEROS = word_set("oh o")
#: Words that the speaker or the listener says between the groups of a number that is read out.
FILLERS = HESITATIONS | word_set(
    """and then okay ok yes yeah yep right alright all sure sorry huh mhm hm got it go ahead on next is it's that's
    followed by the thanks thank you please hold hang wait let me see so oh"""
)
