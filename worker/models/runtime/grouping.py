"""Running a batch's items in groups, and giving their results in the batch's order."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

KeyT = TypeVar("KeyT")
ResultT = TypeVar("ResultT")


def indices_by_key(keys: Iterable[KeyT]) -> dict[KeyT, list[int]]:
    """The indices at which each key occurs."""
    indices: dict[KeyT, list[int]] = {}
    for index, key in enumerate(keys):
        indices.setdefault(key, []).append(index)
    return indices


def run_in_groups(
    groups: Iterable[list[int]], run: Callable[[list[int]], Sequence[ResultT]]
) -> list[ResultT]:
    """Call `run` on each group of indices, and return the results by index. Each index must be in one group."""
    results: dict[int, ResultT] = {}
    for group in groups:
        results.update(zip(group, run(group), strict=True))
    return [results[index] for index in range(len(results))]
