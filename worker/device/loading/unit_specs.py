"""Turning the settings into what the residency manager needs: probes, limits, and a way to load each unit."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from speechfleet.contract.kinds import KINDS, describe_units
from speechfleet.contract.settings import Settings
from speechfleet.host.cpus import usable_cores
from speechfleet.store.fleet.loads import Loads
from speechfleet.worker.device.placement.choice import Placement, exists, place_on, place_unit
from speechfleet.worker.device.placement.obstacles import find_obstacle
from speechfleet.worker.device.speaker_cache.shared import FleetSpeakerCache
from speechfleet.worker.jobs.errors import naming_missing_extra
from speechfleet.worker.models.base import Announce, LoadContext
from speechfleet.worker.models.loading import load_unit
from speechfleet.worker.residency import CudaProbe, HostProbe, Limits, ResidencyManager, UnitSpec
from speechfleet.worker.residency.probes import UnifiedProbe


@cache
def probe_for(device: str) -> CudaProbe | HostProbe:
    if device.startswith("cuda"):
        return CudaProbe(int(device.partition(":")[2]))
    return UnifiedProbe() if device == "mps" else HostProbe()


def limits_of(settings: Settings) -> Limits:
    residency = settings.residency
    min_free = None if residency.min_free_bytes == "auto" else residency.min_free_bytes
    return Limits(residency.coload, residency.max_units, residency.max_bytes, min_free)


def idle_seconds(settings: Settings, name: str) -> float:
    own = settings.units[name].idle_seconds
    return settings.residency.idle_seconds if own is None else own


def load_context(settings: Settings, placed: Placement, announce: Announce) -> LoadContext:
    return LoadContext(
        placed.device,
        placed.engine,
        settings.threads or usable_cores(),
        settings.models_dir,
        announce,
        fleet=describe_units(settings.units),
        can_use=lambda engine: not find_obstacle(engine, placed.device, settings.models_dir),
    )


def unit_spec(
    settings: Settings,
    name: str,
    speakers: FleetSpeakerCache,
    announce: Announce,
    manager: Callable[[], ResidencyManager],
) -> UnitSpec:
    unit = settings.units[name]
    placed = place_unit(unit, settings)

    def loader(placed: Placement) -> Callable[[], Any]:
        def load() -> Any:
            if placed.obstacle:
                raise RuntimeError(f"{placed.device} can't be used, since {placed.obstacle}")
            with naming_missing_extra(KINDS[unit.kind].extra):
                context = replace(
                    load_context(settings, placed, announce),
                    make_room=partial(manager().make_room, name),
                    use_extra=partial(manager().use_extra, name),
                    derive=speakers.derive,
                    cached=speakers.cached,
                )
                return load_unit(unit, context)

        return load

    if placed.engine == "mlx":
        probe = probe_for("mps")
    elif exists(placed.device):
        probe = probe_for(placed.device)
    else:
        # A user's function may be given a GPU that the driver doesn't show. Its size is then measured on the host.
        probe = probe_for("cpu")
    fallback = None
    if unit.when_full == "cpu" and probe.name != "cpu":
        fallback = UnitSpec(loader(place_on(unit, "cpu", settings.models_dir)), probe=probe_for("cpu"))
    return UnitSpec(loader(placed), idle_seconds(settings, name), unit.pin, probe, fallback)


class FleetSizes:
    """The units' measured sizes, kept in Redis so that every worker can make room before its own first load."""

    def __init__(self, settings: Settings, loads: Loads) -> None:
        self._units = settings.units
        self._max_bytes = settings.residency.max_bytes
        self._loads = loads

    def get(self, key: tuple[str, str], /) -> int | None:
        unit, device = key
        return self._loads.size(self._units[unit], device)

    def __setitem__(self, key: tuple[str, str], size: int, /) -> None:
        unit, device = key
        self._loads.save_size(self._units[unit], device, size, is_too_large=0 < self._max_bytes < size)
