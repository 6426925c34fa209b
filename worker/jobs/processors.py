"""A runner's processors: one for each unit that the device process has loaded."""

from typing import NamedTuple

from speechfleet.worker.jobs.messages import NeedsUnit, UnitLoaded
from speechfleet.worker.jobs.part import Part
from speechfleet.worker.models.base import AnyProcessor


class LoadedUnit(NamedTuple):
    processor: AnyProcessor
    #: The model's name and revision.
    label: str


class Processors:
    def __init__(self) -> None:
        self._units: dict[str, LoadedUnit] = {}
        self._waiting: set[Part] = set()

    def add(self, message: UnitLoaded) -> None:
        self._units[message.unit] = LoadedUnit(message.new_processor(), message.label)
        for part in [each for each in self._waiting.copy() if each.unit == message.unit]:
            part.timings.load += message.seconds
            part.wake()

    def remove(self, unit: str) -> None:
        self._units.pop(unit, None)

    def wait_for(self, part: Part) -> LoadedUnit:
        """Wait until the part's unit is loaded, asking the device process for it if need be."""
        unit = self._units.get(part.unit)
        if unit and not part.starts_run:
            return unit
        self._waiting.add(part)
        part.send_to_device(NeedsUnit(part.token))
        try:
            while not (unit := self._units.get(part.unit)):
                part.wait_until(lambda: part.unit in self._units)
        finally:
            self._waiting.remove(part)
        return unit
