"""Imports are inside the fixtures, so that the `cuda` tests can run with only the packages in the GPU kit."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--speech", type=Path, help="a folder of labelled speech; see docs/development.md")
    parser.addoption("--device", default="cpu", help="for the fleet of tests/gpu: cpu, or cuda:N")
    parser.addoption("--chaos-jobs", type=int, default=200)
    parser.addoption("--chaos-seed", type=int, default=1)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    for name in [name for name in os.environ if name.upper().startswith("SPEECHFLEET_")]:
        del os.environ[name]
    # Several test processes share the cores, and threads that spin while they wait would take most of them.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if not hasattr(config, "workerinput"):  # pytest-xdist's workers inherit the folder.
        _use_own_temporary_folder(config)


def _use_own_temporary_folder(config):
    """Send all temporary files, the tests' own and their subprocesses', to one folder that is deleted at exit.

    Killed workers, torch and ONNX Runtime all leave files in TMPDIR. Pass `--basetemp` to keep the tests' folders.
    """
    folder = tempfile.mkdtemp(
        prefix="sf"
    )  # The names are short, since a Unix socket's path has a length limit.
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    if not config.option.basetemp:
        config.option.basetemp = f"{folder}/t"


def pytest_collection_modifyitems(items):
    """Run the slow files first and the quickest folders last, so that the test processes finish together."""
    slow = (
        "test_residency.py",
        "test_speaking.py",
        "test_speakers.py",
        "test_narrating.py",
        "test_kokoro.py",
        "test_packaging.py",
        "test_whisper.py",
        "test_whisper_torch.py",
        "test_fleet.py",
    )
    items.sort(key=lambda item: (item.path.name not in slow, item.path.parent.name in ("text", "contract")))


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_transports"):
        transports = ["redis"] if metafunc.definition.get_closest_marker("redis_only") else ["redis", "http"]
        for name in {"site", "served"}.intersection(metafunc.fixturenames):
            metafunc.parametrize(name, transports, indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Run each test in an empty folder, so that it doesn't read a developer's speechfleet.toml or .env."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _seeded_torch():
    """Models that sample draw from torch's global generator, which would depend on the tests that ran before."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(scope="session")
def speech(pytestconfig):
    folder = pytestconfig.getoption("speech")
    if folder is None:
        pytest.skip("needs labelled speech: make test SPEECH=folder")
    return (pytestconfig.invocation_params.dir / folder).resolve(strict=True)


@pytest.fixture(scope="session")
def whisper():
    from rig.units import load

    return load("openai/whisper-base")


@pytest.fixture(scope="session")
def pocket(tmp_path_factory):
    from rig.pocket import tiny_pocket

    return tiny_pocket(tmp_path_factory.mktemp("pocket"))


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    from rig import media

    return media.save(tmp_path_factory.mktemp("sample") / "sample.wav", media.speech())


@pytest.fixture
def site(tmp_path, request):
    """A Redis and settings of the test's own, with no worker yet."""
    from rig.site import Site

    with Site(tmp_path) as site:
        if getattr(request, "param", None) == "http":
            site.go_through_gateway()
        yield site


@pytest.fixture(scope="module")
def served(tmp_path_factory, request):
    """A Redis and a worker that a module's tests share."""
    from rig.site import UNITS, Site
    from rig.units import steady_voices

    tables = f"""{UNITS}
        options = {{ language = "en" }}
        [units.tts]
        model = "{steady_voices()}"
        [units.my_unit]
        kind = "function"
        loader = "rig.loaders:load"
        [units.broken]
        kind = "function"
        loader = "rig.loaders:broken"
    """
    with Site(tmp_path_factory.mktemp("served"), tables=tables) as site:
        site.worker()
        if getattr(request, "param", None) == "http":
            site.go_through_gateway()
        yield site
