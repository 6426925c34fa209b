"""Arithmetic on ranges of integers, for many at once."""

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Integers = NDArray[np.intp]
#: A row for each range, with its start and the position after its end.
Ranges = NDArray[np.intp]


def true_ranges(mask: Mask) -> Ranges:
    """Each unbroken range of true values."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def lengths_of(ranges: Ranges) -> Integers:
    return ranges[:, 1] - ranges[:, 0]


def offsets_of(lengths: Integers) -> Integers:
    """Where each item starts, if items of these lengths are laid end to end."""
    return np.cumsum(lengths) - lengths


def enumerate_members(counts: Integers) -> tuple[Integers, Integers]:
    """Each member's group and its index in it, for groups of these sizes: [2, 1] gives [0, 0, 1] and [0, 1, 0]."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - offsets_of(counts)[groups]


def total_lengths(ranges: Ranges, groups: Integers, count: int = 0) -> Integers:
    """The summed lengths of each group's ranges, for at least `count` groups."""
    return np.bincount(groups, lengths_of(ranges), count).astype(np.intp)


def intersect(one: Ranges, other: Ranges) -> tuple[Ranges, Integers]:
    """The intersection of two sorted sets of disjoint ranges, and the row of `other` in which each part of it lies."""
    firsts = np.searchsorted(other[:, 1], one[:, 0], "right")
    lasts = np.searchsorted(other[:, 0], one[:, 1], "left")
    rows, nths = enumerate_members(lasts - firsts)
    other_rows = firsts[rows] + nths
    bounds = other[other_rows]
    return one[rows].clip(bounds[:, :1], bounds[:, 1:]), other_rows
