"""What all units have in common: their settings, their kind's description, and what workers publish of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel

from speechfleet.contract.errors import FleetError
from speechfleet.contract.fields import Count, Device, Duration, Section
from speechfleet.contract.requests import Request, TranscribeRequest


class UnitSettings(Section):
    """The keys that every unit has. Each kind's subclass adds its own."""

    kind: str
    device: Device | None = None
    pin: bool = False
    min_warm: Count = 0
    idle_seconds: Duration | None = None
    when_full: Literal["wait", "cpu", "fail"] = "wait"
    time_limit_seconds: Duration | None = None
    load_limit_seconds: Duration = 3600

    @property
    def title(self) -> str:
        """The name of the model that the unit runs, for messages."""
        return self.kind

    @property
    def wanted_engine(self) -> str | None:
        """The engine that the unit's settings ask for. None for `auto`, and for a kind with no `engine` setting."""
        engine = getattr(self, "engine", "auto")
        return None if engine == "auto" else engine

    @property
    def built_in_voices(self) -> Sequence[str]:
        return ()

    def abilities(self) -> dict[str, Any]:
        """The optional fields of `UnitInfo`, as far as they are known without the model."""
        return {}


class ModelSettings(UnitSettings):
    model: str
    revision: str | None = None

    @property
    def title(self) -> str:
        return self.model


@dataclass(frozen=True)
class Kind:
    """The description of a kind. It names its code by strings, so that a producer can read it without any engine."""

    name: str
    settings: type[UnitSettings]
    tasks: Sequence[type[Request]]
    #: The model's class, as `module:name` under `worker/models/`.
    model: str
    #: The function that fetches and checks the model's files, named in the same way.
    fetch: str = "runtime.hub:fetch_model"
    #: The engines for each type of device, in order of preference. A kind with none runs on any device.
    engines: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: The device for a unit whose settings name none. None stands for the worker's device.
    default_device: str | None = None
    #: Whether a unit falls back to the CPU when it can't use the GPU, even under `device = "cuda"`.
    gpu_is_optional: bool = False
    #: The pip extra that installs the kind's libraries.
    extra: str = "worker"
    #: Whether a unit's first load converts its weights. `pull` then loads it too, to get that done ahead.
    converts: bool = False
    #: The default settings of the kind's built-in units, by the units' names.
    built_in: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


class UnitInfo(BaseModel):
    """All that a producer needs to know of a unit. Unknown fields are ignored."""

    kind: str
    tasks: list[str]
    #: `languages` and `translates` are None where only the loaded model can tell.
    languages: list[str] | None = None
    translates: bool | None = None
    #: Whether the unit's built-in voices can be blended.
    blends: bool = False

    def check(self, name: str, request: Request, fleet: Mapping[str, "UnitInfo"]) -> None:
        """Refuse what this unit surely can't do, and name one of the `fleet` that can."""
        serving = {other: info for other, info in fleet.items() if request.task in info.tasks}
        if request.task not in self.tasks:
            needed = " or ".join(dict.fromkeys(info.kind for info in serving.values())) or "different"
            raise FleetError(
                "invalid_request", f"{request.task} needs a {needed} unit, and {name} is a {self.kind} unit."
            )
        if isinstance(request, TranscribeRequest) and (missing := self._missing_ability(request)):
            able = [other for other, info in serving.items() if info._surely_does(request)]
            able.sort(key=lambda other: other != request.default_unit)
            advice = f"Use the unit {able[0]}." if able else "No unit of this fleet is known to."
            raise FleetError("invalid_request", f"{name} {missing}. {advice}")

    def unit_with_more_languages(self, request: Request, fleet: Mapping[str, "UnitInfo"]) -> str | None:
        """A unit of the fleet for the request's task that knows more languages than this one, or None."""
        count = len(self.languages or ())
        able = [
            name
            for name, info in fleet.items()
            if request.task in info.tasks and len(info.languages or ()) > count
        ]
        return request.default_unit if request.default_unit in able else next(iter(able), None)

    def _missing_ability(self, request: TranscribeRequest) -> str | None:
        if request.translate and self.translates is False:
            return "can't translate"
        if request.language and self.languages is not None and request.language not in self.languages:
            return f"doesn't know the language {request.language!r}"
        return None

    def _surely_does(self, request: TranscribeRequest) -> bool:
        knows = not request.language or request.language in (self.languages or ())
        return knows and bool(self.translates or not request.translate)
