"""Keeping the right models loaded on one device. It needs no Celery and no Redis. These names are public."""

from speechfleet.worker.residency.faults import DeviceFault, LoadFailed, NoRoom
from speechfleet.worker.residency.manager import Event, ResidencyManager, UnitSpec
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
