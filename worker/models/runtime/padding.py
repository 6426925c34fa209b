"""Padding sizes to what a kernel or a graph takes."""

import math


def round_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
