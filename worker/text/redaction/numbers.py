"""Reading the numbers in a text, in digits or in words, and telling which look like prices, years or times."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

from num2words import CONVERTER_CLASSES, num2words

from speechfleet.worker.text.redaction.tokens import HAN_DIGITS, Token, tokenize, word_set

_REPEATS = {"double": 2, "triple": 3, "treble": 3, "quadruple": 4}
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9}
_OTHER_NAMES = {"nought": "0", "naught": "0", "niner": "9", "zwo": "2"} | HAN_DIGITS
_MAX_WORDS = 4
CURRENCIES = word_set("$ € £ ¥ ₹")
_UNITS = CURRENCIES | word_set(
    """% percent dollar dollars bucks cent cents euro euros pounds pence yen rupees francs usd eur gbp
    miles kilometres kilometers metres meters kilos kilograms tons people units years months days hours minutes"""
)
_MONTHS = word_set("january february march april may june july august september october november december")
_BEFORE_TIMES = word_set("at from to until till by around before after between")
_ORDINALS = word_set("st nd rd th")
_YEAR, _DAY, _TIME = r"(?:1[5-9]|20)\d\d", r"[0-3]?\d", r"[0-2]?\d[:.][0-5]\d"
_ORDINARY = re.compile(
    "|".join(
        [
            rf"{_YEAR}[-/](?:{_YEAR}|\d\d)",
            rf"{_DAY}([-/.]){_DAY}\1(?:{_YEAR}|\d\d)",
            rf"{_YEAR}[-/][01]\d[-/]{_DAY}",
            rf"{_TIME}(?::\d\d|-{_TIME})?",
            r"[1-9]\d{0,2}(?:[,.]\d{3}){1,2}(?:[.,]\d\d)?",
            r"\d{1,6}[.,]\d\d?|\d\.\d{1,9}",
            r"[1-9]\d?00(?:-[1-9]\d?00)?|[1-9]\d{0,2}(?:000){1,2}",
        ]
    )
)
#: With so many digits, a number is no amount, whatever the model wrote beside it.
_MAX_AMOUNT_DIGITS = 11

#: `year` and `ordinary` have the form of one, but may be a piece of a card's number. An `amount` is surely none.
Form = Literal["plain", "year", "ordinary", "amount"]


@dataclass
class Number:
    #: Its first token, and the one after its last.
    first: int
    last: int
    digits: str
    form: Form = "plain"
    #: It is said digit by digit.
    is_spelt: bool = False


def read_numbers(tokens: Sequence[Token], language: str | None) -> list[Number]:
    """English words are read in any language."""
    words, names, at = [token.word for token in tokens], _names(language), 0
    found: list[Number] = []
    while at < len(words):
        if number := _read(words, at, names):
            found.append(_scaled(_with_year(number, words, names), words, names))
        at = found[-1].last if number else at + 1
    for number in found:
        if _is_amount(number, words):
            number.form = "amount"
    for at, number in enumerate(found):
        for each in _time_of_day(found, at, words) if words[number.first - 1] in _BEFORE_TIMES else ():
            each.form = "amount"
    return found


@cache
def _names(language: str | None) -> dict[tuple[str, ...], str]:
    return {
        tuple(token.word for token in tokenize(num2words(value, lang=each))): str(value)
        for each in filter(CONVERTER_CLASSES.__contains__, (language, "en"))
        for value in range(100)
    } | {(name,): digits for name, digits in _OTHER_NAMES.items()}


def _read(words: Sequence[str], at: int, names: dict[tuple[str, ...], str]) -> Number | None:
    if at >= len(words):
        return None
    if (word := words[at]) in _REPEATS:
        following = words[at + 1 : at + 2]
        if following in (["oh"], ["o"]):
            return Number(at, at + 2, "0" * _REPEATS[word], is_spelt=True)
        if _REPEATS.keys().isdisjoint(following) and (rest := _read(words, at + 1, names)):
            return Number(at, rest.last, rest.digits[0] * (_REPEATS[word] - 1) + rest.digits, is_spelt=True)
    if word[0].isdecimal():
        groups = re.findall(r"\d+", word)
        digits = "".join(str(unicodedata.decimal(each)) for each in "".join(groups))
        form: Form = (
            "year" if re.fullmatch(_YEAR, word) else "ordinary" if _ORDINARY.fullmatch(word) else "plain"
        )
        return Number(at, at + 1, digits, form, len(groups) == len(digits))
    for last in range(min(len(words), at + _MAX_WORDS), at, -1):
        if said := names.get(tuple(words[at:last])):
            return Number(at, last, said, is_spelt=len(said) == 1)
    return None


def _with_year(number: Number, words: Sequence[str], names: dict[tuple[str, ...], str]) -> Number:
    """As in "nineteen ninety"."""
    rest = _read(words, number.last, names) if words[number.last - 1] in ("nineteen", "twenty") else None
    if rest and len(rest.digits) == 2 and not rest.is_spelt:
        return Number(number.first, rest.last, number.digits + rest.digits, "year")
    return number


def _scaled(number: Number, words: Sequence[str], names: dict[tuple[str, ...], str]) -> Number:
    """As in "two thousand and fifty". Only the count of its digits is kept right, and only roughly."""
    last, zeros = number.last, 0
    while last < len(words) and words[last] in _SCALES:
        zeros, last = max(zeros, _SCALES[words[last]]), last + 1
        if (rest := _read(words, last + (words[last : last + 1] == ["and"]), names)) and len(
            rest.digits
        ) <= 2:
            last = rest.last
    if not zeros:
        return number
    digits = number.digits + "0" * zeros
    return Number(
        number.first, last, digits, "amount" if zeros > 3 else "year" if digits == "2000" else "ordinary"
    )


def _time_of_day(numbers: Sequence[Number], at: int, words: Sequence[str]) -> Sequence[Number]:
    """The numbers of "7:30" or "seven thirty", if no other number is near them."""
    own = numbers[at : at + (1 if re.fullmatch(_TIME, words[numbers[at].first]) else 2)]
    following = numbers[at + len(own) : at + len(own) + 1]
    is_time = re.fullmatch(
        _TIME, ":".join(words[own[0].first : own[0].last] if len(own) == 1 else (each.digits for each in own))
    )
    is_alone = not (following and following[0].first == own[-1].last) and own[0].last >= own[-1].first
    # After another digit, "to" may be a two.
    is_digit = (
        words[own[0].first - 1] == "to"
        and at
        and numbers[at - 1].last + 1 == own[0].first
        and numbers[at - 1].form == "plain"
    )
    return own if is_time and is_alone and not is_digit else ()


def _is_amount(number: Number, words: Sequence[str]) -> bool:
    before, after = (
        words[number.first - 1] if number.first else "",
        [*words[number.last : number.last + 2], ""],
    )
    is_next_price = after[0] in CURRENCIES and after[1][:1].isdecimal() and number.form == "plain"
    if before in CURRENCIES or (after[0] in _UNITS and not is_next_price):
        # Models write a large amount with separators.
        is_bare = number.form == "plain" and (
            words[number.first].isdecimal() or words[number.first].count("-") > 1
        )
        return len(number.digits) <= (6 if is_bare else _MAX_AMOUNT_DIGITS)
    is_time = after[0] in ("am", "pm", "o'clock") or after[:2] in (["a", "m"], ["p", "m"])
    is_date = after[0] in _ORDINALS | _MONTHS - {"may"} or before in _MONTHS
    return (is_time or is_date) and len(number.digits) <= 4
