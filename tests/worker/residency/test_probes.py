"""The GPU's probe, on a fake NVML and a fake allocator."""

import os
import sys
from types import SimpleNamespace

import pynvml
import pytest

from speechfleet.host import gpus
from speechfleet.host.gpus import Gpu
from speechfleet.worker.residency import CudaProbe, DeviceFault, Limits, Memory, ResidencyManager, UnitSpec

GIB = 2**30


@pytest.fixture
def handles(monkeypatch):
    """For each UUID, what NVML answers: the free bytes of a 20 GiB GPU, or the class of an error to raise."""
    known = {}

    def handle(uuid):
        if uuid not in known:
            raise pynvml.NVMLError_NotFound
        return uuid

    def memory(uuid):
        if not isinstance(known[uuid], int):
            raise known[uuid]
        return SimpleNamespace(free=known[uuid], total=20 * GIB)

    monkeypatch.setattr(gpus, "gpus", lambda: [Gpu("H100", "own", 20 * GIB, 90, 13_000)])
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", handle)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", memory)
    for name in ("Compute", "Graphics"):
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}RunningProcesses", lambda _: [])
    return known


@pytest.mark.parametrize(
    ("known", "free"),
    [
        ({"GPU-own": 7 * GIB}, 7),
        ({"GPU-parent": pynvml.NVMLError_NoPermission, "MIG-own": 9 * GIB}, 9),
        ({"MIG-own": pynvml.NVMLError_NoPermission}, 20),
        ({}, 20),
    ],
)
def test_gpu_or_mig_instance_is_found_by_its_uuid(handles, known, free):
    handles |= known
    assert CudaProbe(0).memory() == Memory(free * GIB, 20 * GIB)


def test_lost_gpu_is_a_fault(handles):
    handles["GPU-own"] = pynvml.NVMLError_GpuIsLost
    for index, reason in enumerate(["GPU is lost", "doesn't show it"]):
        with pytest.raises(DeviceFault, match=reason):
            CudaProbe(index).memory()


def test_memory_that_torch_only_caches_is_free_but_that_of_graphs_is_not(handles, monkeypatch):
    handles["GPU-own"] = 15 * GIB
    manager = ResidencyManager({"a": UnitSpec(object)}, probe := CudaProbe(0), Limits(), inline=True)
    manager.warm("a")
    cached = {"device": 0, "total_size": 11 * GIB, "active_size": 0, "segment_pool_id": (0, 0)}
    in_use, of_graphs = (
        {"total_size": 4 * GIB, "active_size": 1},
        {"total_size": 2 * GIB, "segment_pool_id": (0, 1)},
    )
    segments = [cached, cached | in_use, cached | of_graphs, cached | {"device": 1}]
    handles["GPU-own"] = GIB
    assert manager.must_evict() == ["a"]
    monkeypatch.setitem(
        sys.modules,
        "torch.cuda",
        SimpleNamespace(is_initialized=lambda: True, memory_snapshot=lambda: segments),
    )
    assert (probe.memory().free, manager.must_evict()) == (12 * GIB, [])


def test_other_programs_memory_is_no_part_of_a_units_size(handles, monkeypatch):
    def load():
        handles["GPU-own"] -= 9 * GIB
        running.extend(
            SimpleNamespace(pid=pid, usedGpuMemory=size * GIB)
            for pid, size in ((os.getpid(), 2), (os.getppid(), 7))
        )

    handles["GPU-own"], running = 19 * GIB, []
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: running)
    manager = ResidencyManager({"a": UnitSpec(load)}, CudaProbe(0), Limits(), inline=True)
    manager.warm("a")
    assert manager.status()[0].bytes == 2 * GIB
