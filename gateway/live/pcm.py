"""The `audioop` functions that the gateway uses in place of NumPy. Since Python 3.13 they come from audioop-lts."""

import warnings

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from audioop import alaw2lin, mul, ratecv, rms, ulaw2lin

__all__ = ["SAMPLE_BYTES", "alaw2lin", "mul", "ratecv", "rms", "ulaw2lin"]

#: Live audio is always 16-bit mono PCM.
SAMPLE_BYTES = 2
