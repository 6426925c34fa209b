"""Reading text files: UTF-8, UTF-16 or UTF-32, with any line ends."""

from typing import IO

from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_TEXT_CHARACTERS

#: Code pages such as Windows-1252 are left out. A file doesn't say which one it is in, and a guess garbles names
#: without any error: detectors read "Muñoz" as "Muńoz", and UTF-8 with one bad byte as "GrÃ¼ÃŸe".
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


def read_text(file: IO[bytes], max_bytes: int) -> str:
    """The file's text with Unix line ends. Raises OSError, or ValueError for a binary or oversized file."""
    if len(data := file.read(max_bytes + 1)) > max_bytes:
        raise ValueError(f"it is over the limit of {max_bytes // 2**20} MiB")
    return decode_text(data)


def read_job_text(file: IO[bytes], name: str) -> str:
    """Read a job's text from a file. A file that is surely over the limit is refused before all of it is read."""
    # No encoding takes more than four bytes for a character.
    max_bytes = 4 * (MAX_TEXT_CHARACTERS + 1)
    data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise FleetError(
            "too_large", f"{name} is over the limit of {MAX_TEXT_CHARACTERS:,} characters. Split it."
        )
    return decode_text(data)


def decode_text(data: bytes) -> str:
    encoding = find_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise ValueError(
            f"line {line:,} is damaged, or in an old code page. Save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError("it is not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def find_encoding(data: bytes) -> str:
    import chardet

    # chardet names no encoding for text with many control codes, such as a terminal's colours.
    return chardet.detect(data, include_encodings=_ENCODINGS, no_match_encoding=None)["encoding"] or "utf-8"
