"""Reading text files as editors really save them."""

import codecs
import io
import re
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_TEXT_CHARACTERS

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_WIDE, _BAD = re.compile(r"[^\x00-\x7f]"), re.compile(r"[\udc80-\udcff]")


def read_text(path: Path) -> str:
    """The file's text with Unix line ends. Raises OSError, or ValueError for what isn't text."""
    return decode_text(path.read_bytes())


def read_job_text(file: IO[bytes], name: str) -> str:
    """A text that is surely too long for a job is refused before all of it is read."""
    # No encoding takes more than four bytes for a character.
    data = file.read((most := 4 * (MAX_TEXT_CHARACTERS + 1)) + 1)
    if len(data) > most:
        raise FleetError(
            "too_large", f"{name} is over the limit of {MAX_TEXT_CHARACTERS:,} characters. Split it."
        )
    return decode_text(data)


def decode_text(data: bytes) -> str:
    try:
        text = data.decode(find_encoding(io.BytesIO(data)))
    except UnicodeDecodeError as error:
        raise ValueError(f"it has a damaged character near byte {error.start:,}. Save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("it is not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def find_encoding(file: IO[bytes]) -> str:
    """It leaves the file at its start."""
    try:
        file.seek(0)
        head = file.read(4096)
        if marked := next((name for mark, name in _MARKS if head.startswith(mark)), None):
            return marked
        # Without a mark, UTF-16 shows by the zero in each of its spaces and Latin letters.
        first, second = (head[at::2].count(0) for at in (0, 1))
        if max(first, second) > 4 * min(first, second) and 20 * (first + second) >= len(head):
            return "utf-16-be" if first > second else "utf-16-le"
        runs = codecs.iterdecode(
            chain([head], iter(partial(file.read, 2**20), b"")), "utf-8", "surrogateescape"
        )
        # UTF-8 with a character cut off still has more good ones than bad.
        balance = sum(
            len(_WIDE.findall(run)) - 2 * len(_BAD.findall(run)) for run in runs if not run.isascii()
        )
        return "utf-8" if balance >= 0 else "cp1252"
    finally:
        file.seek(0)
