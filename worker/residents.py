"""The units that a worker's child holds. Each loads on first use."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil

from speechfleet.contract.errors import FleetError
from speechfleet.contract.settings import Settings
from speechfleet.contract.status import ResidentUnit
from speechfleet.store.presence import Identity, Presence, Residents
from speechfleet.worker.devices import machine_device, unit_device
from speechfleet.worker.failures import describe
from speechfleet.worker.threads import usable_cores
from speechfleet.worker.units import load_unit
from speechfleet.worker.units.base import Announce, LoadContext, Unit


class ResidentUnits:
    def __init__(self, settings: Settings, worker: Identity, presence: Presence) -> None:
        self._settings = settings
        self._worker = worker
        self._presence = presence
        self._units: dict[str, tuple[Unit[Any, Any, Any], int]] = {}
        self._used: dict[str, float] = {}
        self._publish()

    @contextmanager
    def use(self, name: str, announce: Announce) -> Iterator[Unit[Any, Any, Any]]:
        if name not in self._units:
            settings, unit = self._settings, self._settings.units[name]
            before = psutil.Process().memory_info().rss
            try:
                device = unit_device(unit, settings.device)
                context = LoadContext(
                    device, settings.threads or usable_cores(), settings.data_dir / "models", announce
                )
                self._units[name] = (
                    load_unit(unit, context),
                    max(0, psutil.Process().memory_info().rss - before),
                )
            except Exception as error:
                raise FleetError("load_failed", f"Unit {name} can't load: {describe(error)}") from error
            announce("", None)
        self._used[name] = time.time()
        self._publish()
        try:
            yield self._units[name][0]
        finally:
            self._used[name] = time.time()
            self._publish()

    def _publish(self) -> None:
        now = time.time()
        units = [
            ResidentUnit(unit=n, bytes=size, idle_for=now - self._used[n])
            for n, (_, size) in self._units.items()
        ]
        residents = Residents(
            pid=os.getpid(), device=machine_device(self._settings.device), units=units, at=now
        )
        self._presence.publish_residents(self._worker.id, residents)
