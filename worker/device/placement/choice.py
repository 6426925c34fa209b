"""Which device and which engine a unit runs on."""

import logging
import os
import platform
import sys
from pathlib import Path
from typing import NamedTuple

from speechfleet.contract.kinds import KINDS
from speechfleet.contract.settings import Settings
from speechfleet.contract.units import UnitSettings
from speechfleet.host.gpus import OWN_GPU_VARIABLE, gpus
from speechfleet.worker.device.placement.obstacles import find_obstacle

logger = logging.getLogger(__name__)


class Placement(NamedTuple):
    device: str
    engine: str | None
    #: Why the unit can't run on `device` and what to install, or None if it can.
    obstacle: str | None = None
    #: Why a preferred engine or device was not used.
    passed_over: str | None = None


def machine_device(wanted: str) -> str:
    """The device that a setting such as `auto` means on this machine."""
    if wanted == "auto" and not gpus():
        return "mps" if (sys.platform, platform.machine()) == ("darwin", "arm64") else "cpu"
    return f"cuda:{os.environ.get(OWN_GPU_VARIABLE, 0)}" if wanted in ("auto", "cuda") else wanted


def exists(device: str) -> bool:
    return not device.startswith("cuda") or int(device.partition(":")[2]) < len(gpus())


def place_unit(unit: UnitSettings, settings: Settings) -> Placement:
    """Choose a unit's device and engine. The CPU is the fallback under `auto`, or if the kind needs no GPU."""
    kind = KINDS[unit.kind]
    wanted = unit.device or kind.default_device or settings.device
    placed = place_on(unit, machine_device(wanted), settings.models_dir)
    is_optional = unit.device is None and (placed.device == "mps" or kind.gpu_is_optional)
    if placed.obstacle and (wanted == "auto" or is_optional):
        logger.warning("%s runs on the CPU, since %s", unit.title, placed.obstacle)
        return place_on(unit, "cpu", settings.models_dir)._replace(passed_over=placed.obstacle)
    return placed


def place_on(unit: UnitSettings, device: str, cache: Path) -> Placement:
    """Choose the first of the kind's engines that can use this device."""
    by_device = KINDS[unit.kind].engines
    if not by_device:
        return Placement(device, None)
    if not exists(device):
        return Placement(device, None, f"this machine has {len(gpus())} CUDA devices.")
    refusals: list[str] = []
    for engine in by_device.get(device.partition(":")[0], ()):
        if unit.wanted_engine in (None, engine):
            obstacle = find_obstacle(engine, device, cache)
            if not obstacle:
                return Placement(device, engine, passed_over=" ".join(refusals) or None)
            refusals.append(obstacle)
    return Placement(device, None, " ".join(refusals) or "the unit's engine doesn't run on that device.")
