"""Requests, results, errors and settings. The names exported here are public."""

from speechfleet.contract.errors import (
    FleetBusy,
    FleetError,
    FleetUnreachable,
    JobCancelled,
    JobFailed,
    JobRefused,
    SettingsError,
    UnknownJob,
    WaitTimeout,
)
from speechfleet.contract.results import (
    Attempt,
    CallResult,
    Diarization,
    Generation,
    JobWarning,
    MemoryUse,
    Segment,
    Speech,
    Transcript,
    Turn,
    Word,
)
from speechfleet.contract.status import BatchStatus, FleetStatus, JobInfo, Usage
from speechfleet.contract.voices import VoiceInfo

__all__ = [
    "Attempt",
    "BatchStatus",
    "CallResult",
    "Diarization",
    "FleetBusy",
    "FleetError",
    "FleetStatus",
    "FleetUnreachable",
    "Generation",
    "JobCancelled",
    "JobFailed",
    "JobInfo",
    "JobRefused",
    "JobWarning",
    "MemoryUse",
    "Segment",
    "SettingsError",
    "Speech",
    "Transcript",
    "Turn",
    "UnknownJob",
    "Usage",
    "VoiceInfo",
    "WaitTimeout",
    "Word",
]
