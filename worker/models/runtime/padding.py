"""Rounding sizes up to the multiples that kernels and CUDA graphs need."""

import math


def round_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
