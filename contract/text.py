"""Reading text files as editors really save them."""

import codecs
from pathlib import Path

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_text(path: Path) -> str:
    """The file's text with Unix line ends. Raises OSError, or ValueError for what isn't text."""
    return decode_text(path.read_bytes())


def decode_text(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    # Without a mark, UTF-16 shows by the zero in each of its spaces and Latin letters.
    first, second = (data[at:4096:2].count(0) for at in (0, 1))
    if (
        encoding is None
        and max(first, second) > 4 * min(first, second)
        and 20 * (first + second) >= len(data[:4096])
    ):
        encoding = "utf-16-be" if first > second else "utf-16-le"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        if encoding:
            raise
        text = data.decode("cp1252")
    if "\0" in text:
        raise ValueError("it is not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n")
