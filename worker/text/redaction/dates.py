"""Finding dates of birth and a card's expiry date, in digits or in words. Only context tells them from others."""

import bisect
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import babel
from unicode_rbnf import FormatPurpose, RbnfEngine

from speechfleet.contract.requests import Redaction
from speechfleet.worker.text.redaction.number_words import find_number_words
from speechfleet.worker.text.redaction.numbers import CURRENCIES
from speechfleet.worker.text.redaction.tokens import HESITATIONS, Detection, TextToken, tokenize, word_set

_CUE = re.compile(
    r"""(?P<birth_date>
        \b(?: birth\W?(?:day|date)? | born | d\W{0,2}o\W{0,2}b | nacimiento | nac(?:í|ió|id[oa]) | naissance | née?\ le
            | geburts(?:datum|tag) | geboren | nascita | nat[oa]\ il | nascimento | nasci | geboortedatum | рождения
        )\b | 生年月日 | 出生 | 生日
    ) | \b(?P<expiry> expir(?:y|es|ation) | valid\W(?:until|thru|through) | good\Wthr(?:u|ough) )\b""",
    re.IGNORECASE | re.VERBOSE,
)
#: A cue names the first date in this many tokens after it, which leaves room for a name or an address between them.
_MAX_TOKENS_AFTER_CUE = 35
_INSIDE_DATES = HESITATIONS | word_set(
    "of the st nd rd th slash oh o hundred thousand and sorry no de del er 年 月"
)
_BEFORE_DATES = HESITATIONS | word_set("the it's that's he's she's")
#: The length of a date with no month's name, from a year alone to "03/04/1962".
_MIN_DIGITS, _MAX_DIGITS = 4, 10
#: The digits of a date that ends with a year from 1930 to 2009, which may be said without its century.
_OLD_DATE = re.compile(r"(?:\d\d? |m ){2}(?:(?:19 ?)?[3-9]\d|200\d)")


@dataclass(frozen=True)
class _Date:
    #: The date's tokens are those from index `first` up to `last`, which is not included.
    first: int
    last: int
    #: The day, the month and the year, as far as they were said.
    words: frozenset[str]
    #: Whether the date has a day, a month, and a year in which a grown person may have been born.
    is_old: bool


def find_dates(
    text: str,
    tokens: Sequence[TextToken],
    language: str | None,
    found: Sequence[Detection],
    names: Sequence[Detection],
) -> Iterator[Detection]:
    """`found` are a model's dates, in any form. They count only after a cue. `names` are its names."""
    starts = [token.start for token in tokens]
    cues = [(bisect.bisect_left(starts, cue.end()), cue.lastgroup) for cue in _CUE.finditer(text)]
    dates = list(_read_dates(tokens, language))
    spans = sorted(
        [(tokens[each.first].start, tokens[each.last - 1].end) for each in dates]
        + [(each.start, each.end) for each in found]
    )
    by_start = {tokens[each.first].start: each for each in dates}
    # Callers give their date of birth unasked, right after their name or as all that they say.
    name_ends = {bisect.bisect_left(starts, each.end) for each in names}
    birth_dates = {each.words for each in dates if each.is_old and _stands_alone(each, tokens, name_ends)}
    for position, cue in cues:
        kind: Redaction = "birth_date" if cue == "birth_date" else "expiry"
        nearby = tokens[position : position + _MAX_TOKENS_AFTER_CUE]
        at = bisect.bisect_left(spans, (nearby[0].start, 0)) if nearby else len(spans)
        if at == len(spans) or spans[at][0] > nearby[-1].start:
            continue
        # The model and the rules may each have found a part of the same date.
        start, end = spans[at]
        while at < len(spans) and spans[at][0] <= end:
            end = max(end, spans[at][1])
            if kind == "birth_date" and (date := by_start.get(spans[at][0])):
                birth_dates.add(date.words)
            at += 1
        yield Detection(start, end, [kind])
    for date in dates:
        # A date of birth is also removed where it is read back, whole or in part.
        if any(date.words <= words or words <= date.words for words in birth_dates):
            yield Detection(tokens[date.first].start, tokens[date.last - 1].end, ["birth_date"])


def _stands_alone(date: _Date, tokens: Sequence[TextToken], name_ends: Collection[int]) -> bool:
    first = date.first
    while first and tokens[first - 1].word in _BEFORE_DATES and not tokens[first].starts_sentence:
        first -= 1
    ends_sentence = date.last == len(tokens) or tokens[date.last].starts_sentence
    return ends_sentence and (first == 0 or tokens[first].starts_sentence or first in name_ends)


def _read_dates(tokens: Sequence[TextToken], language: str | None) -> Iterator[_Date]:
    """The runs of numbers and months that could be a date: a month with a number, or enough digits."""
    months = _months(language) | _months("en")
    digits, continued = _read_digits(tokens, language)
    runs: list[list[int]] = []
    for at, token in enumerate(tokens):
        if token.word in months or (at in digits and tokens[at - 1].word not in CURRENCIES):
            if not (runs and _INSIDE_DATES.issuperset(each.word for each in tokens[runs[-1][-1] + 1 : at])):
                runs.append([])
            runs[-1].append(at)
    for run in runs:
        has_month = any(at not in digits for at in run)
        count = sum(len(digits[at]) for at in run if at in digits and at not in continued)
        if count and (has_month or _MIN_DIGITS <= count <= _MAX_DIGITS):
            last = run[-1] + 1
            if last < len(tokens) and tokens[last].word in ("st", "nd", "rd", "th"):
                last += 1
            words = frozenset(digits.get(at, tokens[at].word) for at in run)
            form = " ".join(digits.get(at, "m") for at in run if at not in continued)
            yield _Date(run[0], last, words, bool(_OLD_DATE.fullmatch(re.sub(r"[-/.]", " ", form))))


def _read_digits(tokens: Sequence[TextToken], language: str | None) -> tuple[dict[int, str], set[int]]:
    """The digits of the number or ordinal that each token is in, and the tokens that are not their number's first."""
    ordinals = _ordinals(language) | _ordinals("en")
    digits, continued = {}, set()
    for at, token in enumerate(tokens):
        if token.word[0].isdecimal():
            digits[at] = token.word
        elif token.word in ordinals:
            digits[at] = ordinals[token.word]
            if at and tokens[at - 1].word in ("twenty", "thirty"):
                continued.add(at)
    for number in find_number_words(tokens, language).values():
        if number.first not in continued:
            digits |= dict.fromkeys(range(number.first, number.last), number.digits)
            continued.update(range(number.first + 1, number.last))
    return digits, continued


@cache
def _months(language: str | None) -> frozenset[str]:
    with suppress(babel.UnknownLocaleError, ValueError):
        forms = babel.Locale.parse(language or "en").months.values()
        return frozenset(name.lower() for form in forms for name in form["wide"].values())
    return frozenset()


@cache
def _ordinals(language: str | None) -> dict[str, str]:
    """The digits of the days of a month, by the last word of their ordinals."""
    if language not in RbnfEngine.get_supported_languages():
        return {}
    engine = RbnfEngine.for_language(language)
    ordinals = {}
    with suppress(ValueError):  # Some languages have no rules for ordinals.
        for day in range(31, 0, -1):
            for form in engine.format_number(day, FormatPurpose.ORDINAL).text_by_ruleset.values():
                ordinals[tokenize(form)[-1].word] = str(day)
    return ordinals
