"""A device and a clock for the residency manager, in which every byte is accounted for."""

import threading
import weakref

from speechfleet.worker.residency import Limits, Memory, ResidencyManager, UnitSpec


class Model:
    def __init__(self, device, name, size):
        self.name, self.size, self.closed, self.device = name, size, 0, device
        device.threads.add(threading.get_ident())
        # Memory comes back when the last reference goes, as a real model's does.
        device.models.add(self)

    def close(self):
        self.closed += 1
        self.device.threads.add(threading.get_ident())
        self.device.closed.append(self.name)


class Device:
    def __init__(self, total=100, name="fake"):
        self.name, self.total, self.others, self.now = name, total, 0, 0.0
        self.models, self.threads, self.loads, self.closed = weakref.WeakSet(), set(), [], []
        #: What the next loads raise, once they have taken their memory.
        self.errors = []
        self.peak = 0

    def used(self):
        return sum(model.size for model in self.models)

    def memory(self):
        return Memory(self.total - self.others - self.used(), self.total)

    def reserve(self):
        return 0

    def release(self):
        pass

    def spec(self, name, size, **options):
        def load():
            self.loads.append(name)
            if size > self.memory().free:
                raise RuntimeError("CUDA out of memory")
            model = Model(self, name, size)
            self.peak = max(self.peak, self.used())
            if self.errors:
                raise self.errors.pop(0)()
            return model

        return UnitSpec(load, **options)

    def manager(self, specs, limits=Limits(), **options):  # noqa: B008
        specs = {
            name: self.spec(name, spec) if isinstance(spec, int) else spec for name, spec in specs.items()
        }
        return ResidencyManager(specs, self, limits, clock=lambda: self.now, **{"inline": True} | options)
