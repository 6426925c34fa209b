"""Spelling out numbers in English."""

import re

from num2words import num2words

#: A number with optional decimals, and with or without commas between its thousands.
NUMBER = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
#: A number with spaces between its thousands, matched only where it is unlikely to be several numbers in a row.
SPACED_NUMBER = r"(?<![\d.,])\d{1,3}(?: 000| \d{3}(?= \d{3}))(?: \d{3})*\b"
#: A number with more digits than this is read digit by digit.
MAX_DIGITS = 15


def cardinal(number: int | str) -> str:
    whole, _, decimals = str(number).replace(",", "").partition(".")
    if len(whole) > MAX_DIGITS:
        said = digits(whole)
    elif whole:
        said = _words(int(whole), "cardinal")
    else:
        said = ""
    return f"{said} point {digits(decimals)}".strip() if decimals else said


def ordinal(number: int | str) -> str:
    whole = str(number).replace(",", "")
    return digits(whole) if len(whole) > MAX_DIGITS else _words(int(whole), "ordinal")


def year(number: int | str) -> str:
    return _words(int(number), "year").replace("oh-", "oh ")


def digits(text: str) -> str:
    return " ".join(cardinal(digit) for digit in re.findall(r"\d", text))


def pair(text: str) -> str:
    """Read two digits as in a time or a year, where "05" is "oh five"."""
    return f"oh {cardinal(text)}" if text[0] == "0" else cardinal(text)


def fraction(numerator: int, denominator: int) -> str:
    name = {2: "half", 4: "quarter"}.get(denominator) or ordinal(denominator).removeprefix("one ")
    if numerator != 1:
        name = "halves" if denominator == 2 else f"{name}s"
    return f"{cardinal(numerator)} {name}"


def bare(number: str) -> str:
    """Read a number that has no unit or other context: as a year, a code or a cardinal, going by its digits."""
    if re.fullmatch(r"(1[1-9]|20)\d\d", number):
        return year(number)
    is_code = re.fullmatch(r"0\d+|\d{8,}(?<!000)", number)
    return digits(number) if is_code else cardinal(number)


def _words(number: int, form: str) -> str:
    said: str = num2words(number, to=form)
    return said.replace(",", "")
