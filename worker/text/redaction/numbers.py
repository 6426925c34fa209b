"""Reading the numbers in a text, in digits or in words, and telling which look like prices, years or times."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from speechfleet.worker.text.redaction.number_words import NumberWords, find_number_words
from speechfleet.worker.text.redaction.tokens import MONTHS, TextToken, word_set

_REPEATS = {"double": 2, "triple": 3, "treble": 3, "quadruple": 4}
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9}
CURRENCIES = word_set("$ € £ ¥ ₹")
_UNITS = CURRENCIES | word_set(
    """% percent dollar dollars bucks cent cents euro euros pounds pence yen rupees francs usd eur gbp
    miles kilometres kilometers metres meters kilos kilograms tons people units years months days hours minutes
    minute seconds sec weeks business working moment dólares pesos reais"""
)
_BEFORE_TIMES = word_set("at from to until till by around before after between")
_BEFORE_YEARS = word_set("in since")
_DIGIT_NOUNS = word_set("digit digits numbers figures dígitos chiffres ziffern")
_ORDINALS = word_set("st nd rd th")
#: A year belongs to a month that stands at most this many tokens before it, as in "March the 4th, 1985".
_MAX_DATE_TOKENS = 4
_YEAR = r"(?:1[5-9]|20)\d\d"
_DAY = r"[0-3]?\d"
_TIME = r"[0-2]?\d[:.][0-5]\d"
#: Digits that are written like a date, a time, a price or a round number.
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
#: A number with more digits is never an amount, even next to a currency or a unit.
_MAX_AMOUNT_DIGITS = 11

#: A `year` or `ordinary` number looks harmless, but may be a group of a card number. An `amount` is shown to be
#: harmless by its context, such as a currency. All other numbers are `plain`.
NumberForm = Literal["plain", "year", "ordinary", "amount"]


@dataclass
class Number:
    #: The number's tokens are those from index `first` up to `last`, which is not included.
    first: int
    last: int
    digits: str
    form: NumberForm = "plain"
    #: Whether the number was said digit by digit.
    is_spelt: bool = False


def read_numbers(tokens: Sequence[TextToken], language: str | None) -> list[Number]:
    """Find the numbers among the tokens, except those that are surely no personal number, such as a date's."""
    found = read_all_numbers(tokens, language)
    return [each for each in found if not (_is_in_date(each, tokens) or _counts_digits(each, tokens))]


def read_all_numbers(tokens: Sequence[TextToken], language: str | None) -> list[Number]:
    words = [token.word for token in tokens]
    names = find_number_words(tokens, language)
    at = 0
    found: list[Number] = []
    while at < len(words):
        if number := _read(words, at, names):
            found.append(_extend_with_scale(_extend_to_year(number, words, names), tokens, words, names))
            at = found[-1].last
        else:
            at += 1
    for number in found:
        if _is_amount(number, tokens):
            number.form = "amount"
    for at, number in enumerate(found):
        if words[number.first - 1] in _BEFORE_TIMES:
            for each in _time_of_day(found, at, words):
                each.form = "amount"
    return found


def group_numbers(
    numbers: Sequence[Number], tokens: Sequence[TextToken], between: Collection[str]
) -> list[list[Number]]:
    """Group the numbers that follow each other with no words but those in `between`."""
    groups: list[list[Number]] = []
    for number in numbers:
        if not (groups and all(each.word in between for each in tokens[groups[-1][-1].last : number.first])):
            groups.append([])
        groups[-1].append(number)
    return groups


def _read(words: Sequence[str], at: int, names: Mapping[int, NumberWords]) -> Number | None:
    if at >= len(words):
        return None
    word = words[at]
    if word in _REPEATS:
        following = words[at + 1 : at + 2]
        if following in (["oh"], ["o"]):
            return Number(at, at + 2, "0" * _REPEATS[word], is_spelt=True)
        if _REPEATS.keys().isdisjoint(following) and (rest := _read(words, at + 1, names)):
            return Number(at, rest.last, rest.digits[0] * (_REPEATS[word] - 1) + rest.digits, is_spelt=True)
    if word[0].isdecimal():
        groups = re.findall(r"\d+", word)
        digits = "".join(str(unicodedata.decimal(each)) for each in "".join(groups))
        return Number(at, at + 1, digits, _form_of(word), len(groups) == len(digits))
    if said := names.get(at):
        is_spelt = len(said.digits) == 1 or said.digits.startswith("0")
        # Nobody reads out a personal number's digits in groups of more than four.
        form = _form_of(said.digits) if is_spelt or len(said.digits) <= 4 else "ordinary"
        return Number(at, said.last, said.digits, form, is_spelt)
    return None


def _form_of(written: str) -> NumberForm:
    if re.fullmatch(_YEAR, written):
        return "year"
    return "ordinary" if _ORDINARY.fullmatch(written) else "plain"


def _extend_to_year(number: Number, words: Sequence[str], names: Mapping[int, NumberWords]) -> Number:
    """Join "nineteen" or "twenty" with the number after it into a year, as in "nineteen ninety"."""
    rest = _read(words, number.last, names) if words[number.last - 1] in ("nineteen", "twenty") else None
    if rest and len(rest.digits) == 2 and not rest.is_spelt:
        return Number(number.first, rest.last, number.digits + rest.digits, "year")
    return number


def _extend_with_scale(
    number: Number, tokens: Sequence[TextToken], words: Sequence[str], names: Mapping[int, NumberWords]
) -> Number:
    """Extend a number over words such as "hundred" and "thousand", as in "two thousand and fifty".

    The result's digits are not its value, since redaction needs only roughly the right count of them.
    """
    last = number.last
    zeros = 0
    is_round = True
    while last < len(words) and words[last] in _SCALES:
        zeros = max(zeros, _SCALES[words[last]])
        last += 1
        has_and = words[last : last + 1] == ["and"]
        rest = _read(words, last + 1 if has_and else last, names)
        is_round = not rest or len(rest.digits) > 2 or tokens[last].follows_punctuation
        if rest and not is_round:
            last = rest.last
    if not zeros:
        return number
    digits = number.digits + "0" * zeros
    if zeros > 3:
        return Number(number.first, last, digits, "amount")
    if digits == "2000":
        return Number(number.first, last, digits, "year")
    return Number(number.first, last, digits, "ordinary" if is_round or len(digits) > 4 else "plain")


def _time_of_day(numbers: Sequence[Number], at: int, words: Sequence[str]) -> Sequence[Number]:
    """The numbers from index `at` that form a time such as "7:30" or "seven thirty", if no other number adjoins it."""
    count = 1 if re.fullmatch(_TIME, words[numbers[at].first]) else 2
    time = numbers[at : at + count]
    first, last = time[0], time[-1]
    following = numbers[at + len(time) : at + len(time) + 1]
    fields = words[first.first : first.last] if len(time) == 1 else [each.digits for each in time]
    is_time = re.fullmatch(_TIME, ":".join(fields))
    is_alone = not (following and following[0].first == last.last) and first.last >= last.first
    # In "five to seven thirty", "to" may be a misrecognised "two" in a string of digits, so "seven thirty" is no time.
    is_digit = (
        words[first.first - 1] == "to"
        and at > 0
        and numbers[at - 1].last + 1 == first.first
        and numbers[at - 1].form == "plain"
    )
    return time if is_time and is_alone and not is_digit else ()


def _is_amount(number: Number, tokens: Sequence[TextToken]) -> bool:
    token = tokens[number.first]
    before = tokens[number.first - 1].word if number.first and not token.starts_sentence else ""
    following = tokens[number.last : number.last + 2]
    is_sentence_end = not following or following[0].starts_sentence
    after = ["", ""] if is_sentence_end else [*(each.word for each in following), ""]
    is_next_price = after[0] in CURRENCIES and after[1][:1].isdecimal() and number.form == "plain"
    if before in CURRENCIES or (after[0] in _UNITS and not is_next_price):
        # Recognisers write large amounts with separators, so over six bare digits are not taken for an amount.
        is_bare = number.form == "plain" and (token.word.isdecimal() or token.word.count("-") > 1)
        return len(number.digits) <= (6 if is_bare else _MAX_AMOUNT_DIGITS)
    is_time = after[0] in ("am", "pm", "o'clock") or after[:2] in (["a", "m"], ["p", "m"])
    # In capitals, an ordinal's ending is more likely the letters of a postcode, as in "6RD".
    is_ordinal = after[0] in _ORDINALS and tokens[number.last].written.islower()
    is_date = is_ordinal or after[0] in MONTHS - {"may"} or before in MONTHS
    is_year = number.form == "year" and before in _BEFORE_YEARS
    return (is_time or is_date or is_year) and len(number.digits) <= 4


def _is_in_date(number: Number, tokens: Sequence[TextToken]) -> bool:
    """Whether the number is the day or the year that follows a month in the same sentence."""
    if number.form == "year" or re.fullmatch(_YEAR, number.digits):
        reach = _MAX_DATE_TOKENS
    elif re.fullmatch(_DAY, number.digits):
        reach = 1
    else:
        return False
    for at in range(number.first, max(0, number.first - reach), -1):
        previous = tokens[at - 1]
        if tokens[at].starts_sentence or re.search(r"\d{3}", previous.word):
            break
        if previous.word in MONTHS and previous.written != "may":
            return True
    return False


def _counts_digits(number: Number, tokens: Sequence[TextToken]) -> bool:
    """Whether the number says how many digits another has, as in "the three digits on the back"."""
    return len(number.digits) <= 2 and any(
        token.word in _DIGIT_NOUNS and not token.follows_punctuation
        for token in tokens[number.last : number.last + 1]
    )
