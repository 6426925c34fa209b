"""Field types that several tables of the settings share."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field


def _device(device: str) -> str:
    device = device.strip().lower()
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
        raise ValueError(f"{device!r} is not a device; use auto, cpu, cuda, cuda:1 or mps")
    return device


Device = Annotated[str, AfterValidator(_device)]
Count = Annotated[int, Field(ge=0)]
Duration = Annotated[float, Field(ge=0, le=1e9)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
