"""One line of the report of `doctor` or `pull`."""

from typing import Literal

from pydantic import BaseModel

#: `fail` means that jobs are affected. `note` is advice.
Level = Literal["ok", "note", "fail"]


class Finding(BaseModel):
    level: Level
    subject: str
    message: str
    fix: str = ""
