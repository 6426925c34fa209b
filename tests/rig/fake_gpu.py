"""A worker on a fake GPU. The file `gpu` in its folder holds the GPU's free GiB, or `gone`."""

import sys
from pathlib import Path

from speechfleet.host import gpus
from speechfleet.host.gpus import Gpu
from speechfleet.tasks import app
from speechfleet.worker.device.loading import unit_specs
from speechfleet.worker.device.placement import choice as placement
from speechfleet.worker.residency import DeviceFault, HostProbe, Memory


class FakeGpu(HostProbe):
    name = "cuda:0"
    identity = "the GPU"

    def __init__(self, index):
        pass

    def memory(self):
        state = Path("gpu").read_text()
        if state == "gone":
            raise DeviceFault("device_failed", "cuda:0 can't be used: GPU is lost")
        return Memory(int(state) * 2**30, 16 * 2**30)

    def reserve(self):
        return 2 * 2**30


unit_specs.CudaProbe = FakeGpu
gpus.find_gpus = lambda: [Gpu("A GPU", "0", 16 * 2**30, 90, 13_000)]
placement.find_obstacle = lambda _, device, __: None if device == "cpu" else "the GPU is made up."
app.start(["worker", "--hostname", sys.argv[1], "--loglevel=INFO", "--without-mingle"])
