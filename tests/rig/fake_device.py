"""A fake device and clock for the residency manager, with exact accounting of memory."""

import threading
import weakref

from speechfleet.worker.residency import Limits, Memory, ResidencyManager, UnitSpec


class Model:
    def __init__(self, device, name, size):
        self.name, self.size, self.device = name, size, device
        self.closed = 0
        device.threads.add(threading.get_ident())
        # The device holds its models weakly, so memory is freed with the last reference, as a real model's is.
        device.models.add(self)

    def close(self):
        self.closed += 1
        self.device.threads.add(threading.get_ident())
        self.device.closed.append(self.name)


class Device:
    def __init__(self, total=100, name="fake"):
        self.name, self.total = name, total
        #: The memory that other programs use.
        self.others = 0
        self.now = 0.0
        self.models = weakref.WeakSet()
        #: The ids of the threads that loaded or closed a model.
        self.threads = set()
        self.loads, self.closed = [], []
        #: Factories of the errors that the next loads raise, after they have taken their memory.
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
