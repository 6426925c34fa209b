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
from speechfleet.contract.results import CallResult, JobWarning, Segment, Speech, Transcript, Word
from speechfleet.contract.status import FleetStatus, JobInfo
from speechfleet.contract.voices import VoiceInfo

__all__ = [
    "CallResult",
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
    "UnknownJob",
    "VoiceInfo",
    "WaitTimeout",
    "Word",
]
