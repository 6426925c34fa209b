"""Finding dates of birth and a card's expiry date, in digits or in words. Only a cue tells them from other dates."""

import bisect
import re
from collections.abc import Iterator, Sequence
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
_MIN_DIGITS = 4


@dataclass(frozen=True)
class _Date:
    #: The date's tokens are those from index `first` up to `last`, which is not included.
    first: int
    last: int
    #: The day, the month and the year, as far as they were said.
    words: frozenset[str]


def find_dates(
    text: str, tokens: Sequence[TextToken], language: str | None, found: Sequence[Detection]
) -> Iterator[Detection]:
    """`found` are a model's dates, in any form. They too count only after a cue."""
    starts = [token.start for token in tokens]
    cues = [(bisect.bisect_left(starts, cue.end()), cue.lastgroup) for cue in _CUE.finditer(text)]
    if not cues:
        return
    dates = list(_read_dates(tokens, language))
    spans = sorted(
        [(tokens[each.first].start, tokens[each.last - 1].end) for each in dates]
        + [(each.start, each.end) for each in found]
    )
    by_start = {tokens[each.first].start: each for each in dates}
    birth_dates = set()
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


def _read_dates(tokens: Sequence[TextToken], language: str | None) -> Iterator[_Date]:
    """The runs of numbers and months that could be a date: a month with a number, or enough digits."""
    months = _months(language) | _months("en")
    ordinals = _ordinals(language) | _ordinals("en")
    digits = {at: token.word for at, token in enumerate(tokens) if token.word[0].isdecimal()}
    digits |= {at: ordinals[token.word] for at, token in enumerate(tokens) if token.word in ordinals}
    for number in find_number_words(tokens, language).values():
        digits |= dict.fromkeys(range(number.first, number.last), number.digits)
    runs: list[list[int]] = []
    for at, token in enumerate(tokens):
        if token.word in months or (at in digits and tokens[at - 1].word not in CURRENCIES):
            if not (runs and _INSIDE_DATES.issuperset(each.word for each in tokens[runs[-1][-1] + 1 : at])):
                runs.append([])
            runs[-1].append(at)
    for run in runs:
        numbers = [digits[at] for at in run if at in digits]
        has_month = len(numbers) < len(run)
        if sum(map(len, numbers)) >= (1 if has_month else _MIN_DIGITS):
            last = run[-1] + 1
            if last < len(tokens) and tokens[last].word in ("st", "nd", "rd", "th"):
                last += 1
            yield _Date(run[0], last, frozenset(digits.get(at, tokens[at].word) for at in run))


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
