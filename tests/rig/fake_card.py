"""A worker on a made-up GPU. The file `card` in its folder holds the card's free GiB, or `gone`."""

import sys
from pathlib import Path

from speechfleet.tasks import app
from speechfleet.worker import catalogue, devices
from speechfleet.worker.residency import DeviceFault, HostProbe, Memory


class FakeCard(HostProbe):
    name = "cuda:0"
    identity = "the card"

    def __init__(self, index):
        pass

    def memory(self):
        state = Path("card").read_text()
        if state == "gone":
            raise DeviceFault("device_failed", "cuda:0 can't be used: GPU is lost")
        return Memory(int(state) * 2**30, 16 * 2**30)

    def reserve(self):
        return 2 * 2**30


catalogue.CudaProbe = FakeCard
devices.cuda_devices = lambda: 1
app.start(["worker", "--hostname", sys.argv[1], "--loglevel=INFO", "--without-mingle"])
