"""Running a batch's items in groups, and giving their results in the batch's order."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

Key = TypeVar("Key")
Result = TypeVar("Result")


def places_by(keys: Iterable[Key]) -> dict[Key, list[int]]:
    """The places at which each key stands."""
    places: dict[Key, list[int]] = {}
    for at, key in enumerate(keys):
        places.setdefault(key, []).append(at)
    return places


def run_in_groups(groups: Iterable[list[int]], run: Callable[[list[int]], Sequence[Result]]) -> list[Result]:
    """Each of the batch's places is in one group."""
    found: dict[int, Result] = {}
    for group in groups:
        found.update(zip(group, run(group), strict=True))
    return [found[at] for at in range(len(found))]
