"""Numbers in English words."""

import re

from num2words import num2words

#: With or without commas between its thousands.
NUMBER = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
#: With spaces between its thousands, where it can't be several numbers.
SPACED_NUMBER = r"(?<![\d.,])\d{1,3}(?: 000| \d{3}(?= \d{3}))(?: \d{3})*\b"
MAX_DIGITS = 15


def cardinal(number: int | str) -> str:
    whole, _, decimals = str(number).replace(",", "").partition(".")
    said = digits(whole) if len(whole) > MAX_DIGITS else _words(int(whole), "cardinal") if whole else ""
    return f"{said} point {digits(decimals)}".strip() if decimals else said


def ordinal(number: int | str) -> str:
    whole = str(number).replace(",", "")
    return digits(whole) if len(whole) > MAX_DIGITS else _words(int(whole), "ordinal")


def year(number: int | str) -> str:
    return _words(int(number), "year").replace("oh-", "oh ")


def digits(text: str) -> str:
    return " ".join(cardinal(digit) for digit in re.findall(r"\d", text))


def pair(text: str) -> str:
    """Two digits, as after an hour or a century."""
    return f"oh {cardinal(text)}" if text[0] == "0" else cardinal(text)


def fraction(above: int, below: int) -> str:
    name = {2: "half", 4: "quarter"}.get(below) or ordinal(below).removeprefix("one ")
    return f"{cardinal(above)} {name if above == 1 else 'halves' if below == 2 else name + 's'}"


def bare(number: str) -> str:
    """A number with nothing beside it to say what it is."""
    if re.fullmatch(r"(1[1-9]|20)\d\d", number):
        return year(number)
    is_code = re.fullmatch(r"0\d+|\d{8,}(?<!000)", number)
    return digits(number) if is_code else cardinal(number)


def _words(number: int, form: str) -> str:
    said: str = num2words(number, to=form)
    return said.replace(",", "")
