"""Compiling in the background, and falling back. Parakeet's tests run its real functions compiled."""

import time
from types import SimpleNamespace

import pytest
import torch

from speechfleet.worker.models.runtime import compiled
from speechfleet.worker.models.runtime.compiled import Compiled, Compiling
from speechfleet.worker.models.runtime.float8 import Float8Linear
from speechfleet.worker.models.runtime.torch_layers import Linear, inference, join_heads, noise_like

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


@pytest.fixture(autouse=True)
def _inference_and_no_delay(monkeypatch):
    monkeypatch.setattr(compiled, "_DELAY_SECONDS", 0)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    with inference():
        yield


def heads(rows, width=8):
    return noise_like(torch.empty(rows, 2, 3, width))


def joining(cache, *, is_awaited):
    compiling = Compiling(cache, torch.device("cpu"), is_awaited)
    return Compiled(join_heads, lambda: ((heads(9),), (heads(4),)), compiling, variant=None)


@pytest.mark.slow
def test_function_runs_eagerly_until_it_is_compiled_and_is_compiled_only_once(tmp_path, monkeypatch, caplog):
    function = joining(tmp_path, is_awaited=False)
    assert not function.adopt()
    deadline = time.monotonic() + 280
    while not function.adopt():
        assert torch.equal(function(heads(5)), join_heads(heads(5)))
        assert "uncompiled" not in caplog.text
        assert time.monotonic() < deadline
        time.sleep(0.2)
    monkeypatch.setattr(compiled, "_run_compiler", None)
    again = joining(tmp_path, is_awaited=True)
    # The build takes any number of rows. The other width is one that it refuses.
    for x in (heads(20), heads(20, width=5)):
        assert torch.equal(again(x), join_heads(x))
    assert [again._build.guard_check(x) for x in (heads(20), heads(20, width=5))] == [True, False]


class Build(SimpleNamespace):
    def guard_check(self, x):
        return True

    def __call__(self, x):
        if len(x) == 7:
            raise RuntimeError(self.error)
        return join_heads(x) * self.gain


def with_build(monkeypatch, cache, **fields):
    monkeypatch.setattr(compiled, "_run_compiler", lambda *_: None)
    monkeypatch.setattr(compiled, "_read_build", lambda _: Build(**fields))
    return joining(cache, is_awaited=True)


@pytest.mark.parametrize(("gain", "is_used"), [(1.01, True), (1.1, False), (float("nan"), False)])
def test_build_is_used_only_if_it_agrees_with_the_eager_function(tmp_path, monkeypatch, gain, is_used):
    function = with_build(monkeypatch, tmp_path, gain=gain)
    assert torch.equal(function(heads(5)), join_heads(heads(5)) * (gain if is_used else 1))


def test_build_that_fails_later_gives_way_to_the_eager_function(tmp_path, monkeypatch, caplog):
    function = with_build(monkeypatch, tmp_path, gain=1, error="misaligned")
    assert torch.equal(function(heads(7)), join_heads(heads(7)))
    assert not function.is_on
    assert "join_heads runs uncompiled" in caplog.text


def test_out_of_memory_is_raised_and_the_build_stays(tmp_path, monkeypatch):
    function = with_build(monkeypatch, tmp_path, gain=1, error="CUDA out of memory")
    with pytest.raises(RuntimeError, match="out of memory"):
        function(heads(7))
    assert function.is_on


@pytest.mark.slow
def test_without_a_compiler_the_function_runs_eagerly(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    function = joining(tmp_path, is_awaited=True)
    assert torch.equal(function(heads(5)), join_heads(heads(5)))
    assert "needs a C++ compiler" in caplog.text
    assert not list(tmp_path.glob("*/function.pt"))


def test_float8_keeps_small_rows_beside_large_ones():
    linear = Linear(noise_like(torch.empty(32, 64)).bfloat16(), torch.zeros(32).bfloat16())
    x = (noise_like(torch.empty(3, 64)).flip(1) * torch.tensor([[1e-4], [1], [1e4]])).bfloat16()
    found, expected = Float8Linear.of(linear).in_float8(x).float(), linear(x).float()
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.06
