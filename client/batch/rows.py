"""The rows that every source of a batch is read into: text cells by column name, as in a spreadsheet."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from speechfleet.contract.requests import REQUESTS

#: A row must fill at least one of these columns.
INPUT_COLUMNS = ("audio", "text", "text_file", "prompt", "messages", "payload")
#: The columns that a failure report adds to its rows' own.
REPORT_COLUMNS = ("error_row", "error_code", "error_message", "error_id")
#: The columns whose cells name a file.
FILE_COLUMNS = ("audio", "text_file")
#: Every request field is a column. Any other column becomes the job's metadata.
KNOWN_COLUMNS = frozenset({"output", "priority", *INPUT_COLUMNS}).union(
    *(request_type.model_fields for request_type in REQUESTS.values())
)
#: Matches before a cell that a spreadsheet would run as a formula, or read as a number and lose digits of.
_NEEDS_ESCAPE = r"(?='*(?:[=+@\t\r-]|0\d+$|\d{12,}$))"


@dataclass(frozen=True)
class FileVersion:
    """The metadata by which a batch detects that an input file has changed."""

    size: int
    #: The file's modification time, or its ETag in object storage.
    tag: str


@dataclass(frozen=True)
class SourceRow:
    """A manifest's row, or a folder's file."""

    #: The row's number as a spreadsheet or an editor shows it, or None for a folder's file.
    number: int | None
    #: The cells that are not empty, by the names that `column_name` gives.
    cells: dict[str, str]
    #: Text that belongs to no column, such as cells beyond the last heading.
    extra: list[str] = field(default_factory=list)
    #: The error's code and message, if the row can't be read.
    fault: tuple[str, str] | None = None
    #: A failure report's `error_id` cell, which links the row to the one that failed in the original source.
    error_id: str = ""
    #: The input file's version, if a bucket listing already gave it.
    version: FileVersion | None = None


@lru_cache(maxsize=1024)
def column_name(heading: str) -> str:
    """Normalise a known column's heading, so that "Text file" is `text_file`. Other headings keep their spelling."""
    heading = heading.strip().strip("\ufeff")
    normalised = re.sub(r"[\s_-]+", "_", heading).lower()
    return normalised if normalised in KNOWN_COLUMNS else heading


def escape_cell(cell: str) -> str:
    """Prefix an apostrophe where a spreadsheet would otherwise not keep the cell as text."""
    return re.sub(f"^{_NEEDS_ESCAPE}", "'", cell)


def unescape_cell(cell: str) -> str:
    return re.sub(f"^'{_NEEDS_ESCAPE}", "", cell)
