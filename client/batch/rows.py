"""What every source of a batch gives: rows of text cells, as a spreadsheet has them."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from speechfleet.contract.requests import REQUESTS

#: A row needs one of these.
INPUTS = ("audio", "text", "text_file", "prompt", "payload")
#: A report of failures has these beside its rows' own columns. Read as a manifest, they mean nothing.
REPORTED = ("error_row", "error_code", "error_message")
KNOWN = frozenset(
    {
        "output",
        "priority",
        *INPUTS,
        *REPORTED,
        *(name for kind in REQUESTS.values() for name in kind.model_fields),
    }
)
_FORMULA = r"(?='*[=+@\t\r-])"


@dataclass(frozen=True)
class Stamp:
    """What changes when a file does."""

    size: int
    mark: str


@dataclass(frozen=True)
class Row:
    #: As a spreadsheet or an editor numbers it. A folder's files have none.
    number: int | None
    #: Only those that hold something. A known column goes by its own spelling.
    cells: dict[str, str]
    #: What belongs to no column.
    rest: list[str] = field(default_factory=list)
    #: The code and the message, if it can't be read.
    fault: tuple[str, str] | None = None
    #: Its file's, where a listing gave it.
    stamp: Stamp | None = None


@lru_cache(maxsize=1024)
def column_name(heading: str) -> str:
    known = re.sub(r"[\s_-]+", "_", heading := heading.strip().strip("\ufeff")).lower()
    return known if known in KNOWN else heading


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running it as a formula."""
    return re.sub(f"^{_FORMULA}", "'", cell)


def from_text(cell: str) -> str:
    return re.sub(f"^'{_FORMULA}", "", cell)
