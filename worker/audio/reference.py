"""Checking a voice's reference recording, and reading its speech."""

import numpy as np

from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import (
    MAX_REFERENCE_SECONDS,
    MIN_REFERENCE_SECONDS,
    MIN_REFERENCE_SPEECH_SECONDS,
)
from speechfleet.worker.audio.decoding.recording import Recording
from speechfleet.worker.audio.samples import FRAME, RATE, Samples
from speechfleet.worker.audio.source import Source
from speechfleet.worker.audio.vad import SileroVad

_ADVICE = f"A reference needs {MIN_REFERENCE_SECONDS} to {MAX_REFERENCE_SECONDS} s of one person speaking."
_LEAD_SECONDS = 0.25


def check_reference(source: Source) -> float:
    """Check that a recording can serve as a reference, and return its seconds. Raises `bad_audio` or `too_large`."""
    samples, recording = _read(source, RATE)
    seconds = len(samples) / RATE
    spoken = len(_speech_times(samples)) * FRAME / RATE
    if seconds < MIN_REFERENCE_SECONDS:
        fault = f"is too short: {int(10 * seconds) / 10} s"
    elif spoken < MIN_REFERENCE_SPEECH_SECONDS:
        fault = f"has only {spoken:.1f} s of speech" if spoken else "has no speech"
    elif damage := recording.damage():
        fault = f"is damaged at {damage[0][0]:.1f} s"
    else:
        return round(seconds, 3)
    raise FleetError("bad_audio", f"{source.name} {fault}. {_ADVICE}")


def reference_speech(source: Source, rate: int, max_seconds: float = MAX_REFERENCE_SECONDS) -> Samples:
    """Up to `max_seconds` of a reference's samples, starting just before its first word."""
    times = _speech_times(_read(source, RATE)[0])
    start = round(max(0, times[0] - _LEAD_SECONDS) * rate) if times else 0
    return _read(source, rate)[0][start : start + round(max_seconds * rate)]


def _read(source: Source, rate: int) -> tuple[Samples, Recording]:
    recording = Recording(source, rate)
    chunks = [np.zeros(0, np.float32)]
    for chunk in recording:
        # Allow half a second over the limit, since an encoder may pad a recording that was cut to exactly the limit.
        if recording.seconds > MAX_REFERENCE_SECONDS + 0.5:
            raise FleetError("too_large", f"{source.name} is too long. {_ADVICE}")
        chunks.append(chunk)
    return np.concatenate(chunks), recording


def _speech_times(samples: Samples) -> list[float]:
    probabilities = SileroVad().probabilities(samples)
    return [frame * FRAME / RATE for frame, probability in enumerate(probabilities) if probability > 0.5]
