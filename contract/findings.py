"""One line of the report of `doctor` or `pull`."""

from typing import Literal

from pydantic import BaseModel


class Finding(BaseModel):
    #: `fail` means that jobs are affected. `note` is advice.
    level: Literal["ok", "note", "fail"]
    subject: str
    message: str
    fix: str = ""
