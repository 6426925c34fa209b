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
    CallResult,
    Diarization,
    JobWarning,
    Segment,
    Speech,
    Transcript,
    Turn,
    Word,
)
from speechfleet.contract.status import FleetStatus, JobInfo
from speechfleet.contract.voices import VoiceInfo

__all__ = [
    "CallResult",
    "Diarization",
    "FleetBusy",
    "FleetError",
    "FleetStatus",
    "FleetUnreachable",
    "JobCancelled",
    "JobFailed",
    "JobInfo",
    "JobRefused",
    "JobWarning",
    "Segment",
    "SettingsError",
    "Speech",
    "Transcript",
    "Turn",
    "UnknownJob",
    "VoiceInfo",
    "WaitTimeout",
    "Word",
]
