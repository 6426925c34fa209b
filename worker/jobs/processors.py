"""A runner's processors: one for each unit that the device process has offered it."""

from typing import NamedTuple

from speechfleet.worker.jobs.messages import Loaded, Opened
from speechfleet.worker.jobs.part import Part
from speechfleet.worker.models.base import AnyProcessor


class LoadedUnit(NamedTuple):
    processor: AnyProcessor
    #: The model and its revision.
    label: str


class Processors:
    def __init__(self) -> None:
        self._units: dict[str, LoadedUnit] = {}
        self._waiting: set[Part] = set()

    def add(self, message: Loaded) -> None:
        unit = LoadedUnit(message.new_processor(), message.label)
        self._units[message.unit] = unit
        for part in [each for each in self._waiting.copy() if each.unit == message.unit]:
            part.spent.load += message.seconds
            part.wake()

    def remove(self, unit: str) -> None:
        self._units.pop(unit, None)

    def wait_for(self, part: Part) -> LoadedUnit:
        """The part's unit. The device process is asked to load it if need be."""
        if (unit := self._units.get(part.unit)) and not part.is_first:
            return unit
        self._waiting.add(part)
        part.tell(Opened(part.token))
        try:
            while not (unit := self._units.get(part.unit)):
                part.wait_until(lambda: part.unit in self._units)
        finally:
            self._waiting.remove(part)
        return unit
