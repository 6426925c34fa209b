"""Decoding live audio to PCM, and the `audioop` functions that do the arithmetic on its short frames."""

import warnings

import numpy as np

from speechfleet.gateway.raw_audio import Encoding

# Since Python 3.13 the module comes from audioop-lts.
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from audioop import alaw2lin, mul, ratecv, rms, ulaw2lin

__all__ = ["SAMPLE_BYTES", "decode", "mix_channels", "mul", "ratecv", "rms", "split_channels"]

#: A live session's audio is always 16-bit mono PCM.
SAMPLE_BYTES = 2
_FULL_SCALE = 2**15 - 1


def decode(audio: bytes, encoding: Encoding) -> bytes:
    """Whole samples of any encoding as 16-bit PCM."""
    match encoding:
        case "mulaw":
            return ulaw2lin(audio, SAMPLE_BYTES)
        case "alaw":
            return alaw2lin(audio, SAMPLE_BYTES)
        case "linear32":
            samples = np.nan_to_num(np.frombuffer(audio, "<f4")).clip(-1, 1)
            return bytes((samples * _FULL_SCALE).astype("<i2"))
    return audio


def split_channels(audio: bytes, channels: int) -> list[bytes]:
    return [channel.tobytes() for channel in np.frombuffer(audio, "<i2").reshape(-1, channels).T]


def mix_channels(audio: bytes, channels: int) -> bytes:
    if channels == 1:
        return audio
    return bytes(np.frombuffer(audio, "<i2").reshape(-1, channels).mean(axis=1).astype("<i2"))
