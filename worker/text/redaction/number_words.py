"""Finding the numbers that a text gives in words, such as "setecientos once"."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from text_to_num import find_numbers
from unicode_rbnf import RbnfEngine

from speechfleet.worker.text.redaction.tokens import HAN_DIGITS, HESITATIONS, TextToken, tokenize

#: The languages that text2num parses, with their inflections and regional forms. It parses English too, but English
#: is read from a table, since `numbers.py` must tell "four hundred" from "four, hundred" and "nineteen ninety".
_PARSED_LANGUAGES = ("es", "fr", "de", "it", "pt", "nl", "da")
#: Spellings of digits that the Unicode CLDR's rules lack.
_OTHER_NAMES = HAN_DIGITS | {"nought": "0", "naught": "0", "niner": "9", "zwo": "2"}
_OTHER_NAMES |= {"जीरो": "0", "ज़ीरो": "0", "पांच": "5", "छः": "6", "छे": "6", "공": "0"}
#: The max number of words in a name that is looked up in a table.
_MAX_NAME_WORDS = 6
#: A number in another language than the transcript's needs this many digits and words in a row, since one number
#: word is often an ordinary word elsewhere, as "once" and "due" are.
_MIN_FOREIGN_DIGITS = 3
_MIN_FOREIGN_WORDS = 2


@dataclass(frozen=True)
class NumberWords:
    #: The number's tokens are those from index `first` up to `last`, which is not included.
    first: int
    last: int
    digits: str


def find_number_words(tokens: Sequence[TextToken], language: str | None) -> dict[int, NumberWords]:
    """The longest number that starts at each token, by the token's index.

    English and the parsed languages are read in every transcript, since a caller may give a number in their own.
    """
    found = list(_look_up(tokens, None if language in _PARSED_LANGUAGES else language))
    for each in _PARSED_LANGUAGES:
        parsed = _parse(tokens, each)
        found += parsed if each == language else _in_long_rows(parsed, tokens)
    return {number.first: number for number in sorted(found, key=lambda number: number.last)}


def _look_up(tokens: Sequence[TextToken], language: str | None) -> Iterator[NumberWords]:
    names = _names(language)
    first_words = {name[0] for name in names}
    words = tuple(token.word for token in tokens)
    for first, word in enumerate(words):
        if word in first_words:
            for last in range(first + 1, min(len(words), first + _MAX_NAME_WORDS) + 1):
                if digits := names.get(words[first:last]):
                    yield NumberWords(first, last, digits)
                if last < len(tokens) and tokens[last].follows_punctuation:
                    break


@cache
def _names(language: str | None) -> dict[tuple[str, ...], str]:
    """The digits of each small number, by the words of its name in `language` and in English."""
    values = {language or "en": [*range(1_000), *range(1_000, 10_000, 1_000)], "en": list(range(100))}
    names = {}
    for each in values.keys() & set(RbnfEngine.get_supported_languages()):
        engine = RbnfEngine.for_language(each)
        for value in values[each]:
            # A language has a ruleset for each gender and case.
            for form in set(engine.format_number(value).text_by_ruleset.values()):
                if name := tuple(token.word for token in tokenize(form)):
                    names[name] = str(value)
    return names | {(name,): digits for name, digits in _OTHER_NAMES.items()}


@dataclass(frozen=True)
class _ParserToken:
    """A token as text2num reads it."""

    token: TextToken

    def text(self) -> str:
        return self.token.word

    def nt_separated(self, _previous: object) -> bool:
        return self.token.follows_punctuation

    def not_a_number_part(self) -> bool:
        return False


def _parse(tokens: Sequence[TextToken], language: str) -> list[NumberWords]:
    return [
        NumberWords(each.start, each.end, "".join(filter(str.isdecimal, each.text)))
        for each in find_numbers(list(map(_ParserToken, tokens)), language, 0)
        if not each.is_ordinal
    ]


def _in_long_rows(numbers: Sequence[NumberWords], tokens: Sequence[TextToken]) -> Iterator[NumberWords]:
    rows: list[list[NumberWords]] = []
    for number in numbers:
        if not rows or rows[-1][-1].last != number.first:
            rows.append([])
        rows[-1].append(number)
    for row in rows:
        words = {token.word for token in tokens[row[0].first : row[-1].last]} - HESITATIONS
        digit_count = sum(len(number.digits) for number in row)
        if digit_count >= _MIN_FOREIGN_DIGITS and len(words) >= _MIN_FOREIGN_WORDS:
            yield from row
