"""Field types that several requests, or several tables of the settings, share."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from speechfleet.contract import limits
from speechfleet.contract.errors import FleetError


def _device(device: str) -> str:
    device = device.strip().lower()
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
        raise ValueError(f"{device!r} is not a device; use auto, cpu, cuda, cuda:1 or mps")
    return device


def _within_limit(text: Any, info: ValidationInfo) -> str:
    if not isinstance(text, str):
        raise ValueError("must be text")
    if len(text) > (most := limits.MAX_TEXT_CHARACTERS):
        raise FleetError(
            "too_large", f"{info.field_name} has {len(text):,} characters; the limit is {most:,}. Split it."
        )
    # Half an emoji, as JavaScript leaves when it cuts a string.
    return re.sub(r"[\ud800-\udfff]", "\ufffd", text)


AnyText = Annotated[str, BeforeValidator(_within_limit)]
Device = Annotated[str, AfterValidator(_device)]
Count = Annotated[int, Field(ge=0)]
Duration = Annotated[float, Field(ge=0, le=1e9)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
