"""Finding whole words and phrases in a text."""

import bisect
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from speechfleet.contract.words import UNSPACED


@dataclass(frozen=True)
class Occurrence:
    start: int
    end: int
    phrase: str


class PhraseFinder:
    """A small letter in a phrase matches either case, and a capital only a capital: `Will` doesn't find `will`."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self._by_tokens: dict[tuple[str, ...], list[str]] = {}
        # Of the phrases that differ only in case, the most particular is tried first.
        for phrase in sorted(phrases, key=lambda each: -sum(map(str.isupper, each))):
            tokens = tuple(_fold(token[0]) for token in _tokenize(phrase))
            self._by_tokens.setdefault(tokens, []).append(phrase)
        self._sorted = sorted(self._by_tokens)

    def find(self, text: str) -> Iterator[Occurrence]:
        """The occurrences in order, with no overlaps. Of those that start together, the longest is taken."""
        tokens = _tokenize(text)
        end = 0
        for first, token in enumerate(tokens):
            if token.start() >= end and (found := self._longest_from(first, tokens, text)):
                end = found.end
                yield found

    def _longest_from(self, first: int, tokens: Sequence[re.Match[str]], text: str) -> Occurrence | None:
        longest = None
        prefix: tuple[str, ...] = ()
        for last in range(first, len(tokens)):
            prefix += (_fold(tokens[last][0]),)
            if not self._begins_a_phrase(prefix):
                break
            if prefix in self._by_tokens and not _is_part_of_a_word(tokens[first], tokens[last], text):
                start, end = tokens[first].start(), tokens[last].end()
                matching = (each for each in self._by_tokens[prefix] if _has_capitals(text[start:end], each))
                if phrase := next(matching, None):
                    longest = Occurrence(start, end, phrase)
        return longest

    def _begins_a_phrase(self, prefix: tuple[str, ...]) -> bool:
        index = bisect.bisect_left(self._sorted, prefix)
        return index < len(self._sorted) and self._sorted[index][: len(prefix)] == prefix


def _tokenize(text: str) -> list[re.Match[str]]:
    marks = "".join(sorted(each for each in set(text) if unicodedata.category(each).startswith("M")))
    return list(_token_pattern(marks).finditer(text))


@lru_cache(maxsize=64)
def _token_pattern(marks: str) -> re.Pattern[str]:
    r"""`marks` are the text's combining marks, such as Hindi's vowels, which `\w` doesn't match."""
    letter = rf"(?:(?!{UNSPACED.pattern})[\w{marks}])"
    possessive = rf"['’][sS](?!{letter})"
    # An apostrophe joins "don't" into one word, and a point or a comma joins "3.5".
    joiner = rf"(?!{possessive})['’]|(?<=\d)[.,:](?=\d)"
    redaction_label = r"\[[A-Z_]+\]"
    elided_article = r"(?:[lLd]|[qQ]u)['’](?=\w)"
    word = rf"{letter}+(?:(?:{joiner}){letter}+)*"
    other = rf"\S[{marks}]*" if marks else r"\S"
    return re.compile(rf"{redaction_label}|{possessive}|{elided_article}|(?P<word>{word})|(?P<other>{other})")


def _fold(token: str) -> str:
    return unicodedata.normalize("NFC", token).replace("İ", "i").casefold().replace("’", "'")


def _is_part_of_a_word(first: re.Match[str], last: re.Match[str], text: str) -> bool:
    """Whether a sign at the phrase's edge touches a letter, as `&` does in `R&D`."""
    before, after = text[first.start() - 1 : first.start()], text[last.end() : last.end() + 1]
    return any(
        token["other"] and neighbour.isalnum() and not UNSPACED.search(token[0] + neighbour)
        for token, neighbour in ((first, before), (last, after))
    )


def _has_capitals(found: str, phrase: str) -> bool:
    """Whether the text has a capital wherever the phrase has one."""
    letters = (filter(str.isalpha, unicodedata.normalize("NFC", each)) for each in (found, phrase))
    return all(seen.isupper() for seen, wanted in zip(*letters, strict=False) if wanted.isupper())
