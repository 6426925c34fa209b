"""The built wheel: what it holds, and that it works once installed."""

import io
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from rig import FOLDERS, ROOT, media, words
from rig.site import Site


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)
    return next((source / "dist").glob("*.whl"))


def test_wheel_holds_every_file_and_nothing_under_a_bare_name(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*") if path.is_file()]
    assert packed == {f"speechfleet/{path.relative_to(ROOT)}" for path in files if path.suffix != ".pyc"}


@pytest.mark.slow
def test_installed_wheel_brings_its_own_redis_once_and_transcribes(wheel, sample, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "venv"], check=True)
    python = tmp_path / "venv" / "bin" / "python"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel], check=True
    )
    # A .pth file lends this environment's dependencies. It doesn't bring the editable install of speechfleet along.
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )
    with Site(tmp_path, embedded=True) as home:
        env = home.env | {"PATH": str(python.parent)}
        command = [python.with_name("speechfleet"), "transcribe", sample]
        first, second = (subprocess.run(command, env=env, capture_output=True, text=True) for _ in range(2))
    assert words(first.stdout) == words(second.stdout) == words(media.TEXT), first.stderr
    assert "installing conda-forge's" in first.stderr
    # On a slow machine, the command also prints the job's progress.
    assert re.fullmatch(r"(.*sample\.wav: (running|loading).*\n)*", second.stderr)
    assert os.access(Path("data/redis-server/bin/redis-server"), os.X_OK)


@pytest.mark.slow
def test_producer_install_has_all_that_it_needs_and_no_engine(wheel, site, sample):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "venv"], check=True)
    programs = Path("venv/bin").absolute()
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", programs / "python", "install", "-q", wheel], check=True
    )
    site.worker()
    printed = subprocess.check_output([programs / "speechfleet", "transcribe", sample], text=True)
    assert words(printed) == words(media.TEXT)
    subprocess.run([programs / "speechfleet", "voices", "add", "Ann", sample], check=True)
    spoken = subprocess.check_output(
        [programs / "speechfleet", "speak", "Hello.", "--out", "-", "--format", "flac"]
    )
    assert len(media.decode(io.BytesIO(spoken))[0]) > 10_000
    assert not [
        *Path("venv").glob("lib/*/site-packages/torch"),
        *Path("venv").glob("lib/*/site-packages/numpy"),
    ]
