"""Splitting a transcript into words, digits and signs, and the word lists that redaction's finders share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import regex

from speechfleet.contract.requests import Redaction

HAN_DIGITS = dict(zip("〇零一幺二三四五六七八九", "001123456789", strict=True))
#: Marks count as letters, since scripts such as Devanagari write their vowels with them.
_LETTER = rf"(?:(?![{''.join(HAN_DIGITS)}])[\p{{L}}\p{{M}}])"
_TOKEN = regex.compile(rf"\d+(?:[.,:/-]\d+)*|{_LETTER}+(?:['’]{_LETTER}+)*|[{''.join(HAN_DIGITS)}$€£¥₹%+@]")


@dataclass(frozen=True)
class TextToken:
    start: int
    end: int
    written: str
    #: The written form in lower case, with a plain apostrophe.
    word: str
    #: The spaces and punctuation between the previous token and this one. A line end separates two segments.
    separator: str

    @property
    def follows_punctuation(self) -> bool:
        """A hyphen doesn't count, since it joins the words of one number."""
        return bool(self.separator.strip(" -"))

    @property
    def starts_sentence(self) -> bool:
        return bool(re.search(r"[.?!]\s|\n", self.separator))


@dataclass(frozen=True)
class Detection:
    """A span of characters that holds personal data."""

    start: int
    end: int
    #: Every kind of data that the span could be, likeliest first.
    kinds: Sequence[Redaction]


def tokenize(text: str) -> list[TextToken]:
    tokens = []
    end = 0
    for match in _TOKEN.finditer(text):
        word = match[0].lower().replace("’", "'")
        tokens.append(TextToken(match.start(), match.end(), match[0], word, text[end : match.start()]))
        end = match.end()
    return tokens


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


HESITATIONS = word_set("uh um er erm ah eh hmm mm dash hyphen space の")
ZEROS = word_set("oh o")
MONTHS = word_set("january february march april may june july august september october november december")
#: Words that a recogniser may write in place of a digit.
DIGIT_HOMOPHONES = {
    "won": "1",
    "to": "2",
    "too": "2",
    "tree": "3",
    "free": "3",
    "for": "4",
    "fore": "4",
    "sex": "6",
    "ate": "8",
    "nein": "9",
} | dict.fromkeys(ZEROS, "0")
#: Words that the speaker or the listener says between the groups of a number that is read out.
FILLERS = HESITATIONS | word_set(
    """and then okay ok yes yeah yep right alright all sure sorry huh mhm hm got it go ahead on next is it's that's
    followed by the thanks thank you please hold hang wait let me see so oh"""
)
