"""Text normalisation for English speech. The rules run in order, each on the output of the one before."""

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
    "÷": "divided by",
    "≈": "about",
    "≤": "at most",
    "≥": "at least",
    "©": "copyright",
    "§": "section",
    "²": "squared",
    "³": "cubed",
    "°": "degrees",
    "$": "dollars",
    "€": "euros",
    "£": "pounds",
}
_SWAP_SEPARATORS = str.maketrans(".,", ",.")
_NOT_AN_AMOUNT = (
    r"(?<!000)(?![.,:/-]?\d|\w| ?[%°]| (?:lines|words|years|pages|characters|bytes|digits|times|people)\b)"
)
#: Numbers that are read digit by digit, because the words beside them show that they are codes and not amounts.
_CODES = (
    r"(?i)\b(?:zip|postcode|(?:pass)?code|password|pin(?= is|:| \d{4}\b)|otp|cvv|id|extension|ext\."
    r"|(?:account|booking|card|case|claim|confirmation|customer|invoice|member|order|pin|policy|reference|routing|serial"
    rf"|ticket|tracking) (?:number|no\.))(?: (?:is|was))?[:,]? ?#?(\d{{3,}}(?:[ -]\d{{3,}})*){_NOT_AN_AMOUNT}",
    r"(?i)(?<![\d.,])(\d{4,})(?= is your (?:[\w-]+ ){0,3}(?:(?:pass)?code|pin|otp|password)\b)",
    r"#(\d{5,})\b",
    r"[a-z], [A-Z]{2} (\d{5})\b(?![.,]\d)",
)
#: "Lead" as the metal, which espeak-ng always reads as the verb.
_AFTER_METAL_CUE = (
    r"(?i)\b((?:made|out|levels?|traces?|lumps?|tons?|full) (?:of|from|with)"
    r"|contains?|containing|molten|heavy as) lead\b"
)
_BEFORE_METAL_NOUN = (
    r"(?i)\blead[ -](?=(?:pipes?|paint|poisoning|acid|free|based|exposure|bullets?|balloon|oxide)\b)"
)
#: Some rules take quadratic time, so text is normalised in chunks of up to 1,000 characters. A sentence to speak always
#: fits in one chunk, but a text to align may not.
_CHUNK = re.compile(r".{1,1000}(?:\s|$)|.{1000}", re.DOTALL)


def say_in_english(text: str, *, day_first: bool = False) -> str:
    """Spell out a sentence that `letters.tidy` has cleaned. `day_first` says how to read 3/4/2031."""
    return " ".join(_say(chunk, day_first) for chunk in _CHUNK.findall(text))


def _say(text: str, day_first: bool) -> str:
    for pattern, reading in _rules(day_first):
        text = re.sub(pattern, reading, text)
    return text.strip()


def _rules(day_first: bool) -> list[Rule]:
    return [
        # Arithmetic, leftover markup, and web addresses.
        (r"(?<=\d) ?\* ?(?=\d)", " times "),
        (r"(?<=\d) - (?=[\d .+-]*\d ?=)", " minus "),
        (r"!=|≠", " does not equal "),
        (r"(?<=[\w)])\^(?=-?\w)", " to the power of "),
        (r"[*`|]+|(?<!\w)#+(?= )|_+", " "),
        (r"\bhttps?://", ""),
        (
            r"\b(?:[A-Za-z\d-]+[.@])+(?:com|org|net|edu|gov|io|ai|uk|de)\b",
            lambda match: match[0].replace(".", " dot "),
        ),
        # Bring signs and number formats to the one form that the later rules expect.
        (r"° ?(?=[CF]\b)", "°"),
        (r"(?<![\w)%°.-])[-–](?=(?:[A-Z]{0,3}[$€£¥₹])?\.?\d)", "minus "),
        (SPACED_NUMBER + r"|\b\d\d?(?:,\d\d)+,\d{3}\b", _regrouped),
        (r"(?<![\d.,])\d{1,3}(?:\.\d{3})+,\d\d\b", lambda match: match[0].translate(_SWAP_SEPARATORS)),
        (r"(?<![\w/.-])(\d\d?)-(?=\d/\d\d?(?![\d/]))", r"\1 "),
        (r"(?:€|R\$) ?\d+,\d\d\b|\b\d+,\d\d(?= ?€)", lambda match: match[0].replace(",", ".")),
        (r"(T\d\d:\d\d(?::\d\d)?)(?:\.\d+)?([+-])(\d\d):(\d\d)", _utc_offset),
        # Codes, numeric dates and phone numbers go before the rules that would read their dashes as ranges.
        (r"(?i)(?<=\bcall |\bdial )(?:911|999|112)\b|\b\d{5}-\d{4}\b", _telephone),
        *((pattern, _code) for pattern in _CODES),
        (r"\b401\(?[kK]\b\)?", "four oh one K"),
        (calendar.ISO_DATE, calendar.iso_date),
        (calendar.SHORT_DATE, partial(calendar.short_date, day_first=day_first)),
        (r"(?<![\w.,-])(?:\+\d{1,3}[ -]|1-)?(?:\(\d{3}\) ?|\d{3}([-.]))\d{3}[-.]\d{4}\b", _telephone),
        (r"(?<![\w.,-])(?:\d{3}-\d\d-\d{4}|\d{3}-0\d{3}|555-\d{4}|\d{4}(?:-\d{4}){2,})\b", _telephone),
        (r"(?i)\b(?:call|dial|phone|tel|fax|number)\b\D{1,10}(\d{3}-\d{4})\b", _local_telephone),
        # Times, prices, dates in words, version numbers and measurements.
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
            lambda match: f" {' point '.join(map(bare, match[0].split('.')))}",
        ),
        (r"\b(\d)' ?(\d\d?)(?:\"|'')", lambda match: f"{cardinal(match[1])} foot {cardinal(match[2])}"),
        (r"(?<=[\d%])[-–](?=\d+(?:\.\d+)?%)", " to "),
        (amounts.MEASURE, amounts.measure),
        (r".+", lambda match: abbreviations.expand(" ".join(match[0].split()))),
        # Ordinals, decades, fractions, ranges, and all remaining numbers.
        (r"\b(\d{1,3}(?:,\d{3})+|\d+)(?i:st|nd|rd|th)\b", lambda match: ordinal(match[1])),
        (r"(?<!\w)'?([12]\d\d0|[1-9]0)'?s\b", _decade),
        (r"\b24/7\b", "twenty-four seven"),
        (r"(?<![\d/.])(?:(\d{1,3}) )?(\d\d?)/(\d\d?|100)(?![\d/]|\.\d)", _fraction),
        (r"\b([12]\d{3})[-–](\d\d)\b(?!-)", lambda match: f"{year(match[1])} to {pair(match[2])}"),
        (rf"(?<![\w.,-])({NUMBER})(?:[-–:]| [-–] )(?={NUMBER}(?![\d-]))", r"\1 to "),
        (r"(?<=\d) ?x ?(?=\d)", " by "),
        (r"(?<=\d)x\b", " times"),
        (r"(?<=\d)(k|M|bn)\b", lambda match: {"k": " thousand", "M": " million", "bn": " billion"}[match[1]]),
        (r"#(?=\d)", " number "),
        (r"~ ?(?=\w)", " about "),
        (r"(?<![^\s\d])<(?= ?\d)|(?<= )<(?= )", " less than "),
        (r"(?<![^\s\d])>(?= ?\d)|(?<= )>(?= )", " more than "),
        (NUMBER, _number),
        (_AFTER_METAL_CUE, r"\1 led"),
        (_BEFORE_METAL_NOUN, "led "),
        # The letter A, which espeak-ng would read as the article.
        (r"(?<=\w )A(?= [a-z])|(?<![\w'-])A(?= (?:is|was|and|or|to|through)\b(?!-))", "eigh"),
        # Symbols, Greek letters, punctuation and spaces.
        (f"[{''.join(_SIGNS)}]", lambda match: f" {_SIGNS[match[0]]} "),
        (r"[Α-ω]", lambda match: f" {unicodedata.name(match[0], '').rpartition(' ')[2].lower()} "),
        (r"\s*(?:—|–|--+| - )\s*", ", "),
        (r"(?:\.\.\.)(?=\s*\w)", ", "),
        (r"\s+(?=[,.;:!?)](?:\W|$))|(?<=\()\s+", ""),
        (r"\s+", " "),
    ]


def _telephone(match: re.Match[str]) -> str:
    said = ", ".join(map(digits, re.findall(r"\d+", match[0])))
    return f"plus {said}" if match[0].startswith("+") else said


def _code(match: re.Match[str]) -> str:
    said = ", ".join(map(digits, re.split("[ -]", match[1])))
    return f"{match[0].removesuffix(match[1]).replace('#', ' number ')} {said}"


def _local_telephone(match: re.Match[str]) -> str:
    """Read seven digits after a word such as "call" as a phone number. Elsewhere they are as likely a range."""
    return match[0].removesuffix(match[1]) + ", ".join(map(digits, match[1].split("-")))


def _regrouped(match: re.Match[str]) -> str:
    return f"{int(re.sub('[ ,]', '', match[0])):,}" if len(match[0]) < 30 else match[0]


def _utc_offset(match: re.Match[str]) -> str:
    minutes = f" {cardinal(match[4])}" if int(match[4]) else ""
    return f"{match[1]}Z {'plus' if match[2] == '+' else 'minus'} {cardinal(match[3])}{minutes}"


def _decade(match: re.Match[str]) -> str:
    said = year(match[1]) if len(match[1]) == 4 else cardinal(match[1])
    return f"{said[:-1]}ies" if said.endswith("y") else f"{said}s"


def _fraction(match: re.Match[str]) -> str:
    numerator, denominator = int(match[2]), int(match[3])
    if not 0 < numerator < denominator or (denominator > 10 and denominator not in (12, 16, 32, 64, 100)):
        return match[0].replace("/", " ")
    return (f"{cardinal(match[1])} and " if match[1] else "") + fraction(numerator, denominator)


def _number(match: re.Match[str]) -> str:
    said = bare(match[0])
    if match.string[: match.start()][-1:].isalpha():
        said = f" {said}"
    if match.string[match.end() :][:1].isalpha():
        said = f"{said} "
    return said
