"""The residency manager on a real GPU, with no Redis and no download."""

import pytest
import torch

from rig.units import Work, run
from speechfleet.contract import CallResult
from speechfleet.contract.requests import CallRequest
from speechfleet.scheduler.policy.batch_size import BatchSize
from speechfleet.worker.device.batcher import Batcher
from speechfleet.worker.models.base import Model, Output, Processor
from speechfleet.worker.models.pieces import Piece
from speechfleet.worker.residency import CudaProbe, Limits, NoRoom, ResidencyManager, UnitSpec

pytestmark = pytest.mark.cuda
GIB = 2**30


def weights(size):
    return UnitSpec(lambda: torch.ones(size, dtype=torch.uint8, device="cuda"))


@pytest.fixture
def probe():
    pytest.importorskip("pynvml")
    weights(1).load()  # Creates the CUDA context, whose memory is freed only when the process exits.
    probe = CudaProbe(0)
    probe.release()
    return probe


def test_eviction_gives_the_gpu_its_memory_back(probe):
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
    class Counting(Processor):
        def prepare(self, request, part, done):
            return ((number, Piece(number)) for number in range(20))

        def complete(self, item, answer):
            return Output(answer, 0)

        def finalize(self, request, part, values):
            return CallResult(value=values)

    class Greedy(Model):
        batch_size, piece_bytes = 16, probe.memory().free // 6

        def run(self, inputs):
            weights(len(inputs) * self.piece_bytes).load()
            return inputs

    batcher = Batcher(model := Greedy(Counting), BatchSize(pace=0), 0)
    ended = run(model, *(Work(CallRequest()) for _ in range(2)), batcher=batcher)
    assert [each.value for each in ended.values()] == [list(range(20))] * 2
    assert batcher.size.ceiling == 4
