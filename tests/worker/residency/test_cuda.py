"""On a real card. No Redis and no download."""

import pytest
import torch

from rig.units import FakeSource, run
from speechfleet.contract import CallResult
from speechfleet.contract.requests import CallRequest
from speechfleet.worker.residency import CudaProbe, Limits, NoRoom, ResidencyManager, UnitSpec
from speechfleet.worker.runner.work import Work
from speechfleet.worker.units.base import Output, Unit

pytestmark = pytest.mark.cuda
GIB = 2**30


def weights(size):
    return UnitSpec(lambda: torch.ones(size, dtype=torch.uint8, device="cuda"))


@pytest.fixture
def probe():
    pytest.importorskip("pynvml")
    weights(1).load()  # The context, which only the end of the process gives back.
    probe = CudaProbe(0)
    probe.release()
    return probe


def test_eviction_gives_the_card_its_memory_back(probe):
    before = probe.memory().free
    assert before == pytest.approx(torch.cuda.mem_get_info()[0], abs=0.1 * GIB)
    manager = ResidencyManager({"a": weights(GIB)}, probe, inline=True)
    manager.call("a", len)
    assert manager.status()[0].bytes == pytest.approx(GIB, rel=0.02)
    manager.evict()
    assert probe.memory().free == pytest.approx(before, abs=0.02 * GIB)


def test_real_out_of_memory_evicts_idle_units_and_leaks_nothing(probe):
    before = probe.memory()
    units = {
        "a": weights(before.free * 6 // 10),
        "b": weights(before.free * 6 // 10),
        "huge": weights(2 * before.total),
    }
    manager = ResidencyManager(units, probe, Limits(min_free_bytes=0), inline=True)
    manager.call("a", len)
    manager.call("b", len)
    assert [each.name for each in manager.status()] == ["b"]
    with pytest.raises(NoRoom):
        manager.call("huge", len)
    assert probe.memory().free == pytest.approx(before.free, abs=0.02 * GIB)


def test_batch_finds_its_size_after_real_out_of_memory(probe):
    class Greedy(Unit):
        batch_size, piece_bytes = 16, probe.memory().free // 6

        def prepare(self, request, part, done):
            yield from range(20)

        def decode(self, pieces):
            weights(len(pieces) * self.piece_bytes).load()
            return [Output(piece, 0) for piece in pieces]

        def finalize(self, request, part, values):
            return CallResult(value=values)

    table = FakeSource()
    ended = run(Greedy(), *(Work(CallRequest(), None) for _ in range(2)), table=table)
    assert [each.value for each in ended.values()] == [list(range(20))] * 2
    assert table.batch_size.ceiling == 4
