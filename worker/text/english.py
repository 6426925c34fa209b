"""English as a person would read it aloud. The rules run in order, each on what the earlier ones have left."""

import re
import unicodedata
from collections.abc import Callable
from functools import partial

from speechfleet.worker.text import abbreviations, amounts, calendar
from speechfleet.worker.text.numbers import (
    NUMBER,
    SPACED_NUMBER,
    bare,
    cardinal,
    digits,
    fraction,
    ordinal,
    pair,
    year,
)

Rule = tuple[re.Pattern[str] | str, str | Callable[[re.Match[str]], str]]

_SIGNS = {
    "&": "and",
    "+": "plus",
    "=": "equals",
    "@": "at",
    "%": "percent",
    "±": "plus or minus",
    "×": "times",
}
_SIGNS |= {"÷": "divided by", "≈": "about", "≤": "at most", "≥": "at least", "©": "copyright", "§": "section"}
_SIGNS |= {"²": "squared", "³": "cubed", "°": "degrees", "$": "dollars", "€": "euros", "£": "pounds"}
_OTHER_MARKS = str.maketrans(".,", ",.")
_NOT_AN_AMOUNT = (
    r"(?<!000)(?![.,:/-]?\d|\w| ?[%°]| (?:lines|words|years|pages|characters|bytes|digits|times|people)\b)"
)
#: Digits that the words beside them show to be a code.
_CODES = (
    r"(?i)\b(?:zip|postcode|(?:pass)?code|password|pin(?= is|:| \d{4}\b)|otp|cvv|id|extension|ext\."
    r"|(?:account|booking|card|case|claim|confirmation|customer|invoice|member|order|pin|policy|reference|routing|serial"
    rf"|ticket|tracking) (?:number|no\.))(?: (?:is|was))?[:,]? ?#?(\d{{3,}}(?:[ -]\d{{3,}})*){_NOT_AN_AMOUNT}",
    r"(?i)(?<![\d.,])(\d{4,})(?= is your (?:[\w-]+ ){0,3}(?:(?:pass)?code|pin|otp|password)\b)",
    r"#(\d{5,})\b",
    r"[a-z], [A-Z]{2} (\d{5})\b(?![.,]\d)",
)
#: Some rules take quadratic time. A sentence is shorter than this, but a word to align may have any length.
_STRETCH = re.compile(r".{1,1000}(?:\s|$)|.{1000}", re.DOTALL)


def say_in_english(text: str, *, day_first: bool = False) -> str:
    """Spell out a sentence that `letters.tidy` has cleaned. `day_first` says how to read 3/4/2031."""
    return " ".join(_say(stretch, day_first) for stretch in _STRETCH.findall(text))


def _say(text: str, day_first: bool) -> str:
    for pattern, reading in _rules(day_first):
        text = re.sub(pattern, reading, text)
    return text.strip()


def _rules(day_first: bool) -> list[Rule]:
    return [
        (r"(?<=\d) ?\* ?(?=\d)", " times "),
        (r"(?<=\d) - (?=[\d .+-]*\d ?=)", " minus "),
        (r"!=|≠", " does not equal "),
        (r"(?<=[\w)])\^(?=-?\w)", " to the power of "),
        (r"[*`|]+|(?<!\w)#+(?= )|_+", " "),
        (r"\bhttps?://", ""),
        (
            r"\b(?:[A-Za-z\d-]+[.@])+(?:com|org|net|edu|gov|io|ai|uk|de)\b",
            lambda found: found[0].replace(".", " dot "),
        ),
        (r"° ?(?=[CF]\b)", "°"),
        (r"(?<![\w)%°.-])[-–](?=(?:[A-Z]{0,3}[$€£¥₹])?\.?\d)", "minus "),
        (SPACED_NUMBER + r"|\b\d\d?(?:,\d\d)+,\d{3}\b", _ungrouped),
        (r"(?<![\d.,])\d{1,3}(?:\.\d{3})+,\d\d\b", lambda found: found[0].translate(_OTHER_MARKS)),
        (r"(?<![\w/.-])(\d\d?)-(?=\d/\d\d?(?![\d/]))", r"\1 "),
        (r"(?:€|R\$) ?\d+,\d\d\b|\b\d+,\d\d(?= ?€)", lambda found: found[0].replace(",", ".")),
        (r"(T\d\d:\d\d(?::\d\d)?)(?:\.\d+)?([+-])(\d\d):(\d\d)", _offset),
        (r"(?i)(?<=\bcall |\bdial )(?:911|999|112)\b|\b\d{5}-\d{4}\b", _telephone),
        *((pattern, _code) for pattern in _CODES),
        (r"\b401\(?[kK]\b\)?", "four oh one K"),
        (calendar.ISO_DATE, calendar.iso_date),
        (calendar.SHORT_DATE, partial(calendar.short_date, day_first=day_first)),
        (r"(?<![\w.,-])(?:\+\d{1,3}[ -]|1-)?(?:\(\d{3}\) ?|\d{3}([-.]))\d{3}[-.]\d{4}\b", _telephone),
        (r"(?<![\w.,-])(?:\d{3}-\d\d-\d{4}|\d{3}-0\d{3}|555-\d{4}|\d{4}(?:-\d{4}){2,})\b", _telephone),
        (r"(?i)\b(?:call|dial|phone|tel|fax|number)\b\D{1,10}(\d{3}-\d{4})\b", _cued),
        (r"\b(\d\d?) ?[-–] ?(?=\d\d?(?::\d\d)? ?[AaPp]\.?[Mm]\b)(?<!:\d\d.)", r"\1 to "),
        (calendar.TIME, calendar.time),
        (amounts.RANGE, r"\1 to "),
        (amounts.PRICE, amounts.price),
        (amounts.PRICE_BEHIND, amounts.price),
        (r"(?<=\d)(st|nd|rd|th)[-–](?=\d)(?!\d+ [A-Z])", r"\1 to "),
        (calendar.MONTH_FIRST, calendar.month_first),
        (calendar.DAY_FIRST, calendar.day_first),
        (calendar.MONTH_AND_YEAR, calendar.month_and_year),
        (
            r"(?<![\d.])\d+(?:\.\d+){2,}",
            lambda found: f" {' point '.join(map(bare, found[0].split('.')))}",
        ),
        (r"\b(\d)' ?(\d\d?)(?:\"|'')", lambda found: f"{cardinal(found[1])} foot {cardinal(found[2])}"),
        (r"(?<=[\d%])[-–](?=\d+(?:\.\d+)?%)", " to "),
        (amounts.MEASURE, amounts.measure),
        (r".+", lambda found: abbreviations.expand(" ".join(found[0].split()))),
        (r"\b(\d{1,3}(?:,\d{3})+|\d+)(?i:st|nd|rd|th)\b", lambda found: ordinal(found[1])),
        (r"(?<!\w)'?([12]\d\d0|[1-9]0)'?s\b", _decade),
        (r"\b24/7\b", "twenty-four seven"),
        (r"(?<![\d/.])(?:(\d{1,3}) )?(\d\d?)/(\d\d?|100)(?![\d/]|\.\d)", _fraction),
        (r"\b([12]\d{3})[-–](\d\d)\b(?!-)", lambda found: f"{year(found[1])} to {pair(found[2])}"),
        (rf"(?<![\w.,-])({NUMBER})(?:[-–:]| [-–] )(?={NUMBER}(?![\d-]))", r"\1 to "),
        (r"(?<=\d) ?x ?(?=\d)", " by "),
        (r"(?<=\d)x\b", " times"),
        (r"(?<=\d)(k|M|bn)\b", lambda found: {"k": " thousand", "M": " million", "bn": " billion"}[found[1]]),
        (r"#(?=\d)", " number "),
        (r"~ ?(?=\w)", " about "),
        (r"(?<![^\s\d])<(?= ?\d)|(?<= )<(?= )", " less than "),
        (r"(?<![^\s\d])>(?= ?\d)|(?<= )>(?= )", " more than "),
        (NUMBER, _number),
        (f"[{''.join(_SIGNS)}]", lambda found: f" {_SIGNS[found[0]]} "),
        (r"[Α-ω]", lambda found: f" {unicodedata.name(found[0], '').rpartition(' ')[2].lower()} "),
        (r"\s*(?:—|–|--+| - )\s*", ", "),
        (r"(?:\.\.\.)(?=\s*\w)", ", "),
        (r"\s+(?=[,.;:!?)](?:\W|$))|(?<=\()\s+", ""),
        (r"\s+", " "),
    ]


def _telephone(found: re.Match[str]) -> str:
    return "plus " * found[0].startswith("+") + ", ".join(map(digits, re.findall(r"\d+", found[0])))


def _code(found: re.Match[str]) -> str:
    said = ", ".join(map(digits, re.split("[ -]", found[1])))
    return f"{found[0].removesuffix(found[1]).replace('#', ' number ')} {said}"


def _cued(found: re.Match[str]) -> str:
    """Without a word such as "call", seven digits are as likely a range."""
    return found[0].removesuffix(found[1]) + ", ".join(map(digits, found[1].split("-")))


def _ungrouped(found: re.Match[str]) -> str:
    return f"{int(re.sub('[ ,]', '', found[0])):,}" if len(found[0]) < 30 else found[0]


def _offset(found: re.Match[str]) -> str:
    minutes = f" {cardinal(found[4])}" if int(found[4]) else ""
    return f"{found[1]}Z {'plus' if found[2] == '+' else 'minus'} {cardinal(found[3])}{minutes}"


def _decade(found: re.Match[str]) -> str:
    said = year(found[1]) if len(found[1]) == 4 else cardinal(found[1])
    return f"{said[:-1]}ies" if said.endswith("y") else f"{said}s"


def _fraction(found: re.Match[str]) -> str:
    above, below = int(found[2]), int(found[3])
    if not 0 < above < below or (below > 10 and below not in (12, 16, 32, 64, 100)):
        return found[0].replace("/", " ")
    return (f"{cardinal(found[1])} and " if found[1] else "") + fraction(above, below)


def _number(found: re.Match[str]) -> str:
    before, after = found.string[: found.start()][-1:], found.string[found.end() :][:1]
    return " " * before.isalpha() + bare(found[0]) + " " * after.isalpha()
