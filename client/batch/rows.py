"""What every source of a batch gives: rows of text cells, as a spreadsheet has them."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from speechfleet.contract.requests import REQUESTS

#: A row needs one of these.
INPUTS = ("audio", "text", "text_file", "prompt", "messages", "payload")
#: A report of failures has these beside its rows' own columns.
REPORTED = ("error_row", "error_code", "error_message", "error_id")
KNOWN = frozenset(
    {"output", "priority", *INPUTS, *(name for kind in REQUESTS.values() for name in kind.model_fields)}
)
#: What a spreadsheet would run as a formula, or take for a number and so lose digits of.
_FRAGILE = r"(?='*(?:[=+@\t\r-]|0\d+$|\d{12,}$))"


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
    #: In a report: which row of its own source it was.
    origin: str = ""
    #: Its file's, where a listing gave it.
    stamp: Stamp | None = None


@lru_cache(maxsize=1024)
def column_name(heading: str) -> str:
    known = re.sub(r"[\s_-]+", "_", heading := heading.strip().strip("\ufeff")).lower()
    return known if known in KNOWN else heading


def as_text(cell: str) -> str:
    return re.sub(f"^{_FRAGILE}", "'", cell)


def from_text(cell: str) -> str:
    return re.sub(f"^'{_FRAGILE}", "", cell)
