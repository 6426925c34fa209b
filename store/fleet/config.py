"""Reading what workers publish about the fleet, so that a producer needs nothing but `redis_url`."""

import json
from dataclasses import dataclass
from functools import lru_cache

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import describe_units
from speechfleet.contract.names import find_unit, suggest
from speechfleet.contract.requests import Request
from speechfleet.contract.settings import AdmissionSettings, Settings
from speechfleet.contract.units import UnitInfo
from speechfleet.store import keys
from speechfleet.store.redis.client import Redis


@dataclass(frozen=True)
class FleetConfig:
    units: dict[str, UnitInfo]
    storage_url: str
    #: Whether any worker has published its settings. If not, these are the reader's own.
    published: bool
    admission: AdmissionSettings

    def find(self, wanted: str) -> str:
        """The fleet's own spelling of a unit's name."""
        unit = find_unit(wanted, self.units)
        if unit is None:
            hint = suggest(wanted, self.units, 0.6) or f"; the fleet has {', '.join(sorted(self.units))}."
            raise FleetError("unknown_unit", f"There is no unit {wanted!r}{hint}")
        return unit

    def unit_for(self, request: Request, named: str | None = None) -> str:
        """The unit that a request goes to. Raises FleetError if that unit can't serve the request."""
        named = named or request.unit or request.default_unit
        if named is None:
            raise FleetError("invalid_request", f"{request.task} needs a unit.")
        unit = self.find(named)
        self.units[unit].check(unit, request, self.units)
        return unit


def read_config(redis: Redis, own: Settings) -> FleetConfig:
    """The settings that workers have published, with the reader's `own` filling any gaps."""
    batch = redis.pipeline(transaction=False).hgetall(keys.UNIT_INFO)
    described, (storage_url, limits) = batch.mget(keys.STORAGE_URL, keys.ADMISSION).execute()
    # Error messages list the units, so they get a fixed order: as in the reader's own settings, and then by name.
    units = {name: _parse_unit(described[name]) for name in own.units if name in described}
    units |= {name: _parse_unit(text) for name, text in sorted(described.items())}
    # A newer worker may publish limits that this client doesn't know.
    admission = AdmissionSettings.model_validate_json(limits, extra="ignore") if limits else own.admission
    units |= describe_units({name: unit for name, unit in own.units.items() if not find_unit(name, units)})
    return FleetConfig(units, storage_url or own.storage, storage_url is not None, admission)


def read_input_roots(redis: Redis, own: Settings) -> list[str]:
    """The workers' `input_roots`, followed by the storage URL."""
    roots, storage_url = redis.mget(keys.INPUT_ROOTS, keys.STORAGE_URL)
    return [*(json.loads(roots) if roots else own.input_roots), storage_url or own.storage]


def read_built_in_voices(redis: Redis, own: Settings) -> dict[str, list[str]]:
    """The built-in voices of each unit that has any."""
    published = {name: voices.split() for name, voices in redis.hgetall(keys.UNIT_VOICES).items()}
    unpublished = {
        name: list(unit.built_in_voices) for name, unit in own.units.items() if not find_unit(name, published)
    }
    return {name: voices for name, voices in sorted((published | unpublished).items()) if voices}


@lru_cache(maxsize=1024)
def _parse_unit(text: str) -> UnitInfo:
    """Parsing is cached, since every job that is sent reads all units."""
    return UnitInfo.model_validate_json(text)
