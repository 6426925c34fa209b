"""Keeping the right models loaded on one device, with no Celery and no Redis. The names exported here are public."""

from speechfleet.worker.residency.events import Event
from speechfleet.worker.residency.faults import DeviceFault, LoadFailed, NoRoom
from speechfleet.worker.residency.manager import ResidencyManager, UnitSpec
from speechfleet.worker.residency.policy import Limits, Resident
from speechfleet.worker.residency.probes import CudaProbe, HostProbe, Memory, Probe

__all__ = [
    "CudaProbe",
    "DeviceFault",
    "Event",
    "HostProbe",
    "Limits",
    "LoadFailed",
    "Memory",
    "NoRoom",
    "Probe",
    "ResidencyManager",
    "Resident",
    "UnitSpec",
]
