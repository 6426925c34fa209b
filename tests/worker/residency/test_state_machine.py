from contextlib import ExitStack, suppress

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rig.fake_device import Device
from speechfleet.worker.residency import Limits, LoadFailed, NoRoom

NAMES = st.sampled_from("abcde")
LIMITS = st.builds(
    Limits, st.booleans(), st.integers(0, 4), st.sampled_from([0, 40, 80]), st.sampled_from([0, 20])
)


class Residency(RuleBasedStateMachine):
    @initialize(
        limits=LIMITS, sizes=st.lists(st.integers(1, 70), min_size=5, max_size=5), pin=st.none() | NAMES
    )
    def start(self, limits, sizes, pin):
        self.device, self.limits, self.pin, self.borrows, self.events = Device(), limits, pin, [], []
        specs = {
            name: self.device.spec(name, size, pin=name == pin, idle_seconds=50)
            for name, size in zip("abcde", sizes, strict=True)
        }
        self.manager = self.device.manager(specs, limits, on_event=self.events.append)

    @rule(name=NAMES)
    def borrow(self, name):
        was_resident = name in [each.name for each in self.manager.status()]
        stack = ExitStack()
        with suppress(NoRoom, LoadFailed):
            self.borrows.append((stack.enter_context(self.manager.use(name)), stack))
            assert was_resident or self.device.memory().free >= self.limits.min_free_bytes

    @precondition(lambda self: self.borrows)
    @rule(place=st.integers(0, 9))
    def give_back(self, place):
        self.borrows.pop(place % len(self.borrows))[1].close()

    @rule(name=NAMES, failures=st.integers(0, 2))
    def work(self, name, failures):
        tries = []

        def run_out(_):
            tries.append(1)
            if len(tries) <= failures:
                raise MemoryError

        with suppress(NoRoom, LoadFailed):
            self.manager.call(name, run_out)
        assert len(tries) <= 2

    @rule(error=st.sampled_from([OSError, MemoryError]))
    def spoil_the_next_load(self, error):
        self.device.errors.append(error)

    @rule(share=st.integers(0, 80))
    def other_programs_change(self, share):
        self.device.others = min(share, self.device.total - self.device.used())

    @rule(seconds=st.integers(1, 70))
    def idle(self, seconds):
        self.device.now += seconds
        self.manager.evict_idle()
        assert all(each.pinned or each.idle_for < 50 for each in self.manager.status())

    @rule(name=st.none() | NAMES)
    def evict(self, name):
        free = [
            each.name for each in self.manager.status() if not each.borrowed and name in (None, each.name)
        ]
        assert self.manager.evict(name) == free

    @invariant()
    def limits_hold(self):
        resident = self.manager.status()
        assert len(resident) <= (self.limits.slots or 5)
        assert sum(each.bytes for each in resident) <= (self.limits.max_bytes or 100)

    @invariant()
    def nothing_borrowed_is_unloaded(self):
        borrowed = {each.name for each in self.manager.status() if each.borrowed}
        assert borrowed == {model.name for model, _ in self.borrows}
        assert not any(model.closed for model, _ in self.borrows)

    @invariant()
    def pin_goes_only_when_asked(self):
        reasons = {each.reason for each in self.events if (each.action, each.unit) == ("evict", self.pin)}
        assert reasons <= {"asked", "no room"}

    @invariant()
    def no_byte_goes_missing(self):
        logged = sum(each.bytes * (1 if each.action == "load" else -1) for each in self.events)
        assert self.device.used() == logged == sum(each.bytes for each in self.manager.status())


TestResidency = Residency.TestCase
TestResidency.settings = settings(derandomize=True, database=None, deadline=None, max_examples=150)
