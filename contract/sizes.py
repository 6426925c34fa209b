"""Sizes in bytes, as people write them."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, ByteSize, TypeAdapter, ValidationError

_BYTE_SIZE = TypeAdapter(ByteSize)


def parse_size(value: Any) -> int:
    # pydantic reads "1,5 GB" as 1 byte, so the whole text must be one number and one unit.
    if re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgtp]i?)?b?\s*", str(value), re.IGNORECASE):
        try:
            text = str(value).strip()
            return int(_BYTE_SIZE.validate_python(text + "b" if text[-1].lower() in "kmgtpi" else text))
        except (ValidationError, OverflowError):
            pass
    raise ValueError(f'{value!r} is not a size; write a number of bytes, or the like of "28GiB" or "1.5 GB"')


def format_size(size: int) -> str:
    return ByteSize(size).human_readable(separator=" ")


Size = Annotated[int, BeforeValidator(parse_size)]
