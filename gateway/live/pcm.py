"""Arithmetic on raw samples: `audioop` from the standard library, or since Python 3.13 from audioop-lts."""

import warnings

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from audioop import alaw2lin, mul, ratecv, rms, ulaw2lin

__all__ = ["alaw2lin", "mul", "ratecv", "rms", "ulaw2lin"]
