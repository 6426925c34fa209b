"""Field types that several requests, or several tables of the settings, share."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from speechfleet.contract import limits
from speechfleet.contract.errors import FleetError


def _check_device(device: str) -> str:
    device = device.strip().lower()
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
        raise ValueError(f"{device!r} is not a device; use auto, cpu, cuda, cuda:1 or mps")
    return device


def _check_text(text: Any, info: ValidationInfo) -> str:
    if not isinstance(text, str):
        raise ValueError("must be text")
    limit = limits.MAX_TEXT_CHARACTERS
    if len(text) > limit:
        raise FleetError(
            "too_large", f"{info.field_name} has {len(text):,} characters; the limit is {limit:,}. Split it."
        )
    # Replace lone surrogates, which UTF-8 can't encode. JavaScript leaves one when it cuts a string inside an emoji.
    return re.sub(r"[\ud800-\udfff]", "\ufffd", text)


AnyText = Annotated[str, BeforeValidator(_check_text)]
Device = Annotated[str, AfterValidator(_check_device)]
Count = Annotated[int, Field(ge=0)]
Duration = Annotated[float, Field(ge=0, le=1e9)]


class Section(BaseModel):
    """A table of the settings."""

    model_config = ConfigDict(extra="forbid", frozen=True)
