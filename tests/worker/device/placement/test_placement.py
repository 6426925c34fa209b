import subprocess
import sys
from types import SimpleNamespace

import pytest

from speechfleet.contract.settings import Settings
from speechfleet.host.gpus import OWN_GPU_VARIABLE, Gpu
from speechfleet.worker.device.placement import choice as placement
from speechfleet.worker.device.placement import obstacles, trial

H100, V100 = Gpu("H100", "1", 2**36, 90, 13_000), Gpu("V100", "2", 2**34, 70, 13_000)


@pytest.fixture
def gpus(monkeypatch):
    found = [H100, V100]
    for module in ("speechfleet.host.gpus", placement.__name__):
        monkeypatch.setattr(f"{module}.gpus", lambda: found)
    return found


@pytest.mark.parametrize(
    ("unit", "device", "broken", "expected"),
    [
        ("asr", "auto", [], ("cuda:1", "torch")),
        ("asr", "cuda:0", [], ("cuda:0", "torch")),
        ("asr", "auto", ["torch"], ("cpu", "onnxruntime")),
        ("asr", "cuda", ["torch"], ("cuda:1", None)),
        ("asr", "mps", [], ("mps", "mlx")),
        ("asr", "mps", ["mlx"], ("mps", "torch")),
        ("diarize", "auto", ["onnxruntime"], ("cuda:1", "torch")),
        ("diarize", "cuda", ["onnxruntime", "torch"], ("cpu", "onnxruntime")),
        ("tts", "cuda", [], ("cpu", "onnxruntime")),
    ],
)
def test_unit_takes_the_first_engine_that_works(gpus, monkeypatch, unit, device, broken, expected):
    monkeypatch.setenv(OWN_GPU_VARIABLE, "1")
    monkeypatch.setattr(
        placement, "find_obstacle", lambda engine, on, _: on != "cpu" and engine in broken and engine
    )
    settings = Settings(device=device)
    placed = placement.place_unit(settings.units[unit], settings)
    assert placed[:2] == expected
    assert bool(placed.obstacle) == (placed.engine is None)


@pytest.mark.parametrize("engine", ["torch", "onnxruntime"])
def test_trial_runs_on_a_device_that_works(engine):
    run = subprocess.run(
        [sys.executable, "-m", trial.__name__, engine, "cpu"], capture_output=True, text=True
    )
    assert (run.returncode, run.stdout.strip()) == (0, "")


@pytest.mark.parametrize(
    ("gpu", "error", "advice"),
    [
        (V100, "no kernel image is available", "CUDA 13 has dropped this GPU"),
        (H100._replace(driver=12_080), "The NVIDIA driver is too old", "driver R580"),
    ],
)
def test_failed_trial_says_what_to_install(gpus, monkeypatch, gpu, error, advice):
    def fail(_):
        raise RuntimeError(f"{error}\nand more")

    gpus[0], (title, _, advise) = gpu, trial._ENGINES["torch"]
    monkeypatch.setitem(trial._ENGINES, "torch", (title, fail, advise))
    monkeypatch.setitem(sys.modules, "torch.version", SimpleNamespace(cuda="13.0"))
    status, obstacle = trial.run_trial("torch", "cuda:0")
    assert (status, obstacle.startswith(f"{title} can't use the {gpu.name}: {error}. ")) == (1, True)
    assert advice in obstacle


def test_only_a_pass_is_remembered_and_only_for_its_driver(gpus, monkeypatch, tmp_path):
    def ask(status):
        monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(returncode=status, stdout=""))
        return obstacles.find_obstacle.__wrapped__("torch", "cuda:0", tmp_path)

    crashed = "torch crashed on cuda:0, with status -11."
    obstacles_found = [ask(status) for status in (-11, obstacles.NO_ROOM, -11, 0, -11)]
    assert obstacles_found == [crashed, None, crashed, None, None]
    gpus[0] = H100._replace(driver=12_000)
    assert ask(-11) == crashed
