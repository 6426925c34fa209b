"""Sizes in bytes, as people write them."""

import re
from fractions import Fraction
from typing import Annotated, Any

from pydantic import BeforeValidator, ByteSize

# Sizes are parsed here because pydantic's `ByteSize` reads "1,5 GB" as 1 byte and "5. GB" as 5 bytes, and rounds
# "4.1 GB" down.
_SIZE = re.compile(
    r"(?P<number>\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:(?P<prefix>[kmgtp])(?P<binary>i)?)?b?"
)


def parse_size(value: Any) -> int:
    if found := _SIZE.fullmatch(str(value).strip().lower()):
        power = " kmgtp".index(found["prefix"] or " ")
        size: Fraction = Fraction(found["number"]) * (1024 if found["binary"] else 1000) ** power
        # Refuse a size such as "0.5", whose unit was forgotten. Rounded down to 0, it would turn the limit off.
        if size.denominator == 1 or (power and size > 1):
            return int(size)
    raise ValueError(f'{value!r} is not a size; write a number of bytes, or the like of "28GiB" or "1.5 GB"')


def format_size(size: int) -> str:
    return ByteSize(size).human_readable(separator=" ")


Size = Annotated[int, BeforeValidator(parse_size)]
