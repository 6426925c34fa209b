"""What `doctor` and `pull` have to say of one thing."""

from typing import Literal

from pydantic import BaseModel


class Finding(BaseModel):
    #: Only `fail` keeps jobs from running as they should.
    level: Literal["ok", "note", "fail"]
    subject: str
    message: str
    fix: str = ""
