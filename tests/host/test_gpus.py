"""A machine whose driver shows two GPUs that no library can use."""

import json
import shutil
import subprocess
import sys

import pytest

from rig import ROOT, until, words
from rig.site import Site
from speechfleet.host.gpus import Gpu


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    subprocess.run(
        ["cc", "-shared", "-fPIC", ROOT / "tests/rig/driver.c", "-o", folder / "libcuda.so.1"], check=True
    )
    return {"LD_LIBRARY_PATH": str(folder)}


def test_gpus_are_read_from_the_driver(driver):
    program = "import json, speechfleet.host.gpus as gpus; print(json.dumps(gpus.find_gpus()))"
    assert [
        Gpu(*each)
        for each in json.loads(subprocess.check_output([sys.executable, "-c", program], env=driver))
    ] == [
        Gpu("H100", "11111111-1111-1111-1111-111111111111", 16 * 2**30, 90, 12_040),
        Gpu("V100", "22222222-2222-2222-2222-222222222222", 16 * 2**30, 70, 12_040),
    ]


@pytest.mark.slow
def test_each_gpu_gets_a_worker_whose_units_fall_back_to_the_cpu(driver, tmp_path, sample):
    with Site(tmp_path, embedded=True) as site:
        site.start("up", log="up", env=driver)

        def devices():
            status = site.run("status", "--json")
            return sorted(
                each["device"] for each in json.loads(status.stdout or '{"workers": []}')["workers"]
            )

        until(lambda: devices() == ["cuda:0", "cuda:1"], 120)
        assert "weather" in words(site.run("transcribe", sample).stdout)


@pytest.mark.slow
def test_doctor_says_what_to_install(driver, tmp_path):
    with Site(tmp_path, embedded=True) as site:
        findings = json.loads(site.run("doctor", "--json", env=driver).stdout)
    said = " ".join(each["message"] for each in findings if each["subject"] == "unit asr")
    assert "runs on the CPU, since torch can't use the H100" in said


def test_makefile_pins_torch_with_a_gpu_and_upgrades_pip_first(driver, tmp_path):
    command = [
        "make",
        "--dry-run",
        "-C",
        ROOT,
        f"VENV={tmp_path}",
        f"PYTHON={sys.executable}",
        f"{tmp_path}/.installed",
    ]
    for env in (driver, {"CUDA_VISIBLE_DEVICES": ""}):
        plan = subprocess.check_output(command, env={"PATH": "/usr/bin:/bin"} | env, text=True)
        assert plan.index("'pip>=23.2.1'") < plan.index("'torch==2.") < plan.index("'.[all]'")


def test_gpu_check_with_no_gpu_says_so_and_fails():
    env = {"PATH": "/usr/bin:/bin", "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        ["make", "-C", ROOT, f"PYTHON={sys.executable}", "gpu-check"], env=env, capture_output=True, text=True
    )
    assert (run.returncode, "no NVIDIA GPU" in run.stderr) == (2, True)
