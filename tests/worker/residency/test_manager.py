import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

from rig.fake_device import Device, Model
from speechfleet.worker.residency import DeviceFault, Limits, LoadFailed, NoRoom, UnitSpec
from speechfleet.worker.residency.faults import is_out_of_memory, is_sticky


@pytest.fixture
def device():
    return Device()


def use(manager, device, names):
    for name in names:
        device.now += 1
        with manager.use(name):
            pass
    return "".join(sorted(each.name for each in manager.status()))


@pytest.mark.parametrize(
    ("limits", "left", "reason"),
    [
        (Limits(coload=False), "c", "coload, for c"),
        (Limits(max_units=2), "ac", "max_units, for c"),
        (Limits(max_bytes=70), "ac", "max_bytes, for c"),
        (Limits(min_free_bytes=20), "ac", "min_free_bytes, for c"),
    ],
)
def test_least_recently_used_unit_goes_with_its_reason(device, limits, left, reason):
    events = []
    manager = device.manager({"a": 30, "b": 30, "c": 30}, limits, on_event=events.append)
    assert use(manager, device, "abac") == left
    assert [(event.reason, event.bytes) for event in events if event.action == "evict"][-1] == (reason, 30)


def test_room_is_made_before_the_load_from_a_remembered_size(device):
    manager = device.manager({"a": 40, "b": 40}, Limits(max_bytes=50), sizes={("b", "fake"): 40})
    assert (use(manager, device, "ab"), device.peak) == ("b", 40)


@pytest.mark.parametrize("limits", [Limits(min_free_bytes=20), Limits(max_bytes=50)])
def test_remembered_size_that_refuses_a_unit_is_measured_again(device, limits):
    sizes = {("a", "fake"): 95}
    assert (use(device.manager({"a": 30}, limits, sizes=sizes), device, "a"), sizes) == (
        "a",
        {("a", "fake"): 30},
    )


def test_first_load_during_which_memory_grew_for_another_reason_is_not_refused(device):
    def load():
        if not device.loads:
            beside.append(Model(device, "a cache", 40))
        return device.spec("a", 30).load()

    beside, manager = [], device.manager({"a": UnitSpec(load)}, Limits(max_bytes=50))
    assert (use(manager, device, "a"), manager.status()[0].bytes) == ("a", 30)


def test_unit_that_is_really_too_large_is_measured_again_only_now_and_then(device):
    manager = device.manager({"a": 60}, Limits(max_bytes=50), sizes={("a", "fake"): 60})
    for device.now, loads in ((0, 1), (599, 1), (601, 2)):
        with pytest.raises(NoRoom) as caught:
            manager.warm("a")
        assert (caught.value.can_never_fit, len(device.loads), device.used()) == (True, loads, 0)


def test_borrowed_unit_is_never_unloaded(device):
    manager = device.manager({"a": 1, "b": 1}, Limits(coload=False))
    with manager.use("a") as model:
        device.now += 1000
        assert manager.evict() == manager.evict_idle() == []
        with pytest.raises(NoRoom) as caught, manager.use("b"):
            pass
        assert (model.closed, caught.value.can_never_fit) == (0, False)


def test_two_borrowers_cause_one_load_on_one_thread_which_blocks_nothing_else(device):
    started, finish = threading.Event(), threading.Event()

    def slow():
        started.set()
        finish.wait(30)
        return device.spec("slow", 1).load()

    manager = device.manager({"warm": 1, "slow": UnitSpec(slow)}, inline=False)
    use(manager, device, ["warm"])
    with ThreadPoolExecutor() as pool:
        borrowers = [pool.submit(manager.call, "slow", id) for _ in range(2)]
        started.wait(30)
        assert use(manager, device, ["warm"]) == "warm"
        finish.set()
    manager.close()
    assert borrowers[0].result() == borrowers[1].result()
    assert device.loads == device.closed == ["warm", "slow"]
    assert len(device.threads - {threading.get_ident()}) == len(device.threads) == 1


def test_borrower_interrupted_during_a_load_holds_nothing(device, request):
    interrupted = threading.Event()
    # A test run in the background starts with SIGINT ignored.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )

    def slow():
        time.sleep(0.2)  # Gives the borrower time to reach its wait, for which there is no condition to poll.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        interrupted.wait(30)

    manager = device.manager({"first": 1, "slow": UnitSpec(slow)}, inline=False)
    use(manager, device, ["first"])
    with pytest.raises(KeyboardInterrupt), manager.use("slow"):
        pass
    interrupted.set()
    assert manager.evict() == ["first", "slow"]
    manager.close()
    manager.close()


def test_pin_spares_a_unit_from_all_but_an_explicit_evict(device):
    manager = device.manager({"a": device.spec("a", 1, pin=True), "b": 1, "c": 1}, Limits(max_units=2))
    assert use(manager, device, "abc") == "ac"
    device.now += 1000
    assert (manager.evict_idle(), manager.evict("b"), manager.evict("a")) == (["c"], [], ["a"])


def test_idle_clock_starts_when_the_last_job_ends_and_touch_restarts_it(device):
    used = []
    specs = {
        name: device.spec(name, 1, idle_seconds=seconds)
        for name, seconds in zip("abc", (10, 20, 0), strict=True)
    }
    manager = device.manager(specs, on_use=used.append)
    assert not manager.touch("a")
    with manager.use("a"), manager.use("b"), manager.use("c"):
        device.now = 100
    device.now = 109
    assert (manager.evict_idle(), manager.touch("a")) == ([], True)
    device.now = 118
    assert manager.evict_idle() == []
    device.now = 119
    assert manager.evict_idle() == ["a"]
    device.now = 10_000
    assert (manager.evict_idle(), used, device.loads) == (["b"], list("abca"), list("abc"))


def test_failed_load_leaves_nothing_and_backs_off(device):
    manager = device.manager({"a": 10, "b": 10})
    device.errors = [lambda: OSError("bad weights")] * 2
    for device.now in (0, 1, 2, 5):
        with pytest.raises(LoadFailed, match="OSError: bad weights"), manager.use("a"):
            pass
        assert device.used() == 0
    assert device.loads == ["a", "a"]
    assert use(manager, device, "ba") == "ab"


def test_out_of_memory_evicts_idle_units_and_tries_once_more(device):
    manager = device.manager({"a": 60, "b": 60, "c": 10})
    assert (use(manager, device, "ab"), device.loads) == ("b", list("abb"))

    def work(model):
        if device.memory().free < 50:
            raise MemoryError
        return model.name

    assert (manager.call("c", work), device.closed) == ("c", list("ab"))


@pytest.mark.parametrize("when", ["limit", "load", "work"])
def test_fallback_takes_over_when_the_device_is_full(device, when):
    host = Device(1000, "host")
    spec = device.spec("a", 200 if when == "load" else 50, fallback=host.spec("a", 50, probe=host))
    manager = device.manager({"a": spec}, Limits(max_bytes=10 if when == "limit" else 0))

    def work(model):
        if model.device is device:
            raise MemoryError
        return model.device

    assert manager.call("a", work) is host
    assert ([each.device for each in manager.status()], device.used()) == (["host"], 0)


def test_unit_that_can_never_fit_is_told_from_one_that_must_wait_and_evicts_nothing(device):
    sizes = {("big", "fake"): 95, ("b", "fake"): 50}
    manager = device.manager({"a": 5, "b": 50, "big": 95}, Limits(min_free_bytes=10), sizes=sizes)
    use(manager, device, "a")
    for name, device.others, can_never_fit in (("b", 60, False), ("big", 0, True)):
        with pytest.raises(NoRoom, match="min_free_bytes") as caught, manager.use(name):
            pass
        assert caught.value.can_never_fit == can_never_fit
    assert (device.loads, device.closed) == (["a", "big"], ["big"])


@pytest.mark.parametrize(
    ("size", "loads"), [(10, 1), (25, 1), (50, 2)], ids=["wrong", "right", "out of memory"]
)
def test_unit_that_has_waited_for_room_for_a_minute_is_measured_again_once(device, size, loads):
    manager = device.manager({"a": size}, Limits(min_free_bytes=20), sizes={("a", "fake"): 50})
    device.others, counts = 60, []
    for device.now in (0, 59, 61, 9999):
        with suppress(NoRoom):
            manager.warm("a")
        counts.append(len(device.loads))
    assert (counts, bool(manager.status())) == ([0, 0, loads, loads], size == 10)


def test_sticky_error_is_not_tried_again(device):
    calls = []

    def work(model):
        calls.append(model.name)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with pytest.raises(DeviceFault):
        device.manager({"a": 1}).call("a", work)
    assert calls == ["a"]


def test_close_that_fails_still_frees_the_unit(device):
    manager = device.manager({"a": 10})
    manager.call("a", lambda model: setattr(model, "close", lambda: 1 / 0))
    assert (manager.evict(), device.used()) == (["a"], 0)


def raised(action):
    try:
        action()
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def test_real_allocation_failures_are_out_of_memory():
    import onnxruntime
    import torch
    from onnx import TensorProto, helper

    graph = helper.make_graph(
        [helper.make_node("ConstantOfShape", ["shape"], ["huge"])],
        "huge",
        [helper.make_tensor_value_info("shape", TensorProto.INT64, [1])],
        [helper.make_tensor_value_info("huge", TensorProto.FLOAT, None)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for action in (
        lambda: np.empty(2**55),
        lambda: torch.empty(2**55),
        lambda: session.run(None, {"shape": np.array([2**55])}),
    ):
        assert is_out_of_memory(raised(action))


@pytest.mark.parametrize(
    ("error", "out_of_memory", "sticky"),
    [
        (RuntimeError("CUDA failed with error out of memory"), True, False),
        (RuntimeError("cuBLAS failed with status CUBLAS_STATUS_ALLOC_FAILED"), True, False),
        (
            RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"),
            True,
            False,
        ),
        (RuntimeError("CUDA error: device-side assert triggered"), False, True),
        (RuntimeError("CUDA error: unspecified launch failure"), False, True),
        (RuntimeError("CUDA error: no kernel image is available"), False, False),
        (ValueError("the text says: out of memory"), False, False),
    ],
)
def test_device_errors_are_told_apart(error, out_of_memory, sticky):
    assert (is_out_of_memory(error), is_sticky(error)) == (out_of_memory, sticky)


@pytest.mark.parametrize("while_loading", [False, True])
@pytest.mark.parametrize(
    ("unit", "error", "gone"),
    [
        ("on GPU", RuntimeError("CUDA out of memory"), "idle on GPU"),
        ("on GPU", MemoryError(), "idle on host"),
        ("on host", RuntimeError("DefaultCPUAllocator: can't allocate memory"), "idle on host"),
    ],
)
def test_out_of_memory_evicts_only_from_the_memory_that_was_full(unit, error, gone, while_loading):
    gpu, host, errors = Device(name="cuda:0"), Device(name="cpu"), [error]

    def fail_once(*_):
        if errors:
            raise errors.pop()

    specs = {f"{state}on GPU": gpu.spec(f"{state}on GPU", 1) for state in ("", "idle ")}
    specs |= {f"{state}on host": host.spec(f"{state}on host", 1, probe=host) for state in ("", "idle ")}
    manager = gpu.manager(specs)
    manager.warm("idle on GPU")
    manager.warm("idle on host")
    if while_loading:
        (gpu if unit == "on GPU" else host).errors.append(errors.pop)
    manager.call(unit, fail_once)
    assert gpu.closed + host.closed == [gone]


def test_extra_models_count_towards_their_unit_and_only_the_last_two_stay(device):
    manager, loads = device.manager({"a": 10}), []

    def extra(key):
        return manager.use_extra("a", key, lambda: loads.append(key) or (key.upper(), 20))

    assert manager.call("a", lambda _: [extra(key) for key in "xyxzxy"]) == list("XYXZXY")
    assert (loads, manager.status()[0].bytes) == (list("xyzy"), 50)


@pytest.mark.parametrize(
    ("size", "left"), [(10, {"a": 20, "b": 30}), (30, {"a": 40}), (60, {"a": 10, "b": 30})]
)
def test_extra_model_evicts_other_units_for_max_bytes_or_else_goes(device, size, left):
    manager = device.manager({"a": 10, "b": 30}, Limits(max_bytes=50))
    use(manager, device, "b")
    manager.call("a", lambda _: manager.use_extra("a", "x", lambda: (None, size)))
    assert {each.name: each.bytes for each in manager.status()} == left
