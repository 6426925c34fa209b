"""Recording, checking and dropping graphs, mostly on fake ones. Each engine's own tests replay its decode step."""

import gc
import weakref

import pytest
import torch

from rig.graphs import FakeRecorder, fake_graphs
from speechfleet.worker.models.runtime.cuda_graphs import CudaGraphs


class Counter:
    def __init__(self, device="cpu"):
        self.values = torch.zeros(4, device=device)
        self.graphs = CudaGraphs(self.values.device, "A counter")

    def increment(self, rows):
        self.values[:rows] += 1

    def count(self, *sizes):
        self.graphs.verify(self.increment, [1], self.values.zero_, [self.values])
        self.values.zero_()
        for size in sizes:
            self.graphs.run(self.increment, self.graphs.bucket(size, [1, 4]))
        return self.values.tolist()


class Refusing(FakeRecorder):
    def __init__(self, error, sizes):
        super().__init__()
        self.error, self.sizes = error, sizes

    def record(self, function):
        if function.args == self.sizes:
            raise RuntimeError(self.error)
        return super().record(function)


class Frozen(FakeRecorder):
    def record(self, function):
        return lambda: None


def test_each_bucket_is_recorded_once_and_each_run_is_one_call(monkeypatch):
    recorder = fake_graphs(monkeypatch)
    assert Counter().count(1, 2, 3, 1) == [4, 2, 2, 2]
    assert recorder.recorded == [(1,), (4,)]


@pytest.mark.parametrize(
    ("recorder", "reason"),
    [
        (Frozen(), "other values"),
        (Refusing("not permitted", (1,)), "not permitted"),
        (Refusing("late", (4,)), "late"),
    ],
)
def test_graph_that_differs_or_fails_gives_way_to_eager_calls(monkeypatch, caplog, recorder, reason):
    fake_graphs(monkeypatch, recorder)
    counter = Counter()
    assert (counter.count(1, 4, 4, 1), counter.graphs.is_on) == ([4, 2, 2, 2], False)
    assert "A counter decodes without CUDA graphs" in caplog.text
    assert reason in caplog.text


def test_out_of_memory_while_recording_is_raised_and_graphs_stay_on(monkeypatch):
    recorder = fake_graphs(monkeypatch, Refusing("CUDA out of memory", (4,)))
    counter = Counter()
    with pytest.raises(RuntimeError, match="out of memory"):
        counter.count(4)
    recorder.sizes = None
    assert (counter.count(4, 4), counter.graphs.is_on) == ([2] * 4, True)


def test_graphs_end_with_their_engine(monkeypatch):
    fake_graphs(monkeypatch)
    (counter := Counter()).count(4)
    held = [weakref.ref(each.__self__) for each in counter.graphs._replays.values()]
    del counter
    gc.collect()
    assert [each() for each in held] == [None, None]


@pytest.mark.cuda
def test_real_graph_outlives_those_of_many_other_engines():
    class Multiplier(Counter):
        def increment(self, rows):
            self.values[:rows] += (square @ square)[0, :rows] / 2048

    square = torch.ones(2048, 2048, device="cuda")
    (first := Multiplier("cuda:0")).count(4)
    for _ in range(40):
        Multiplier("cuda:0").count(4)
    torch.cuda.empty_cache()
    assert (first.count(4, 4, 1), first.graphs.is_on) == ([3, 2, 2, 2], True)
