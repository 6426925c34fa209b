"""Packs `make gpu-check` for a Linux host with no network, which has Python 3.12, torch, NumPy and ONNX Runtime.

make gpu-kit [SPEECH=/path/to/speech]
"""

import argparse
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from collections.abc import Iterable
from importlib.metadata import Distribution, distribution
from pathlib import Path
from unittest import mock

from huggingface_hub import constants
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpu import models
from gpu.weights import ORIGINAL, ROUNDED, round_weights
from rig import CACHE, ROOT
from rig.kokoro import MODEL as KOKORO
from rig.kokoro import kokoro_voices
from speechfleet.client.embedded.redis_server import find_redis_server

_PYTHON = "3.12"
_EXTRAS = ("worker", "gateway", "piper", "kokoro")
_TOOLS = (
    "faster-whisper",
    "hypothesis",
    "pip",
    "pytest-timeout",
    "setuptools",
)
#: Packages that the host already has, and py-rattler, which only installs the Redis that the kit brings.
_LEFT_OUT = ("numpy", "onnxruntime", "py-rattler", "torch", "torchaudio")
_SMALL_MODELS = {
    models.TINY: "*",
    "onnx-community/pyannote-segmentation-3.0": "onnx/model.onnx",
    "rhasspy/piper-voices": "en/en_US/ljspeech/medium/*",
    KOKORO: "**/*.*",
}
_MAX_CHUNK_BYTES = 58 * 2**20
_PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")


def needed_packages() -> list[Distribution]:
    """The check's packages and all their dependencies, at the installed versions that the tests have passed with."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    pending = list(map(Requirement, (*project["dependencies"], *_TOOLS)))
    for extra in _EXTRAS:
        pending += map(Requirement, project["optional-dependencies"][extra])
    found: dict[str, Distribution] = {}
    seen = set()
    while pending:
        wanted = pending.pop()
        name, extras = canonicalize_name(wanted.name), frozenset(wanted.extras)
        if name in _LEFT_OUT or (name, extras) in seen:
            continue
        seen.add((name, extras))
        found[name] = distribution(name)
        requirements = map(Requirement, found[name].requires or ())
        pending += [each for each in requirements if _applies_on_host(each, extras)]
    return list(found.values())


def _applies_on_host(requirement: Requirement, extras: Iterable[str]) -> bool:
    if not requirement.marker:
        return True
    python = {"python_version": _PYTHON, "python_full_version": f"{_PYTHON}.3"}
    return any(requirement.marker.evaluate(python | {"extra": extra}) for extra in ("", *extras))


def download(names: Iterable[str], folder: Path) -> None:
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 36))]
    target = [f"--python-version={_PYTHON}", *(f"--platform={tag}_{platform.machine()}" for tag in tags)]
    subprocess.run(
        [*_PIP, "download", "--no-deps", "--only-binary=:all:", *target, "-d", folder, *names], check=True
    )


def add_wheels(folder: Path) -> None:
    pure, compiled = [], []
    for package in needed_packages():
        group = pure if "none-any" in (package.read_text("WHEEL") or "") else compiled
        group.append(f"{package.name}=={package.version}")
    # `pip wheel` also builds the pure packages that publish only their source.
    subprocess.run([*_PIP, "wheel", "--no-deps", "-w", folder, *pure], check=True)
    download(compiled, folder)


def add_redis(folder: Path) -> None:
    """Add conda-forge's Redis, which runs on any Linux, with the shared libraries that it brings."""
    with mock.patch.dict(os.environ, PATH=""):  # An empty PATH hides the system's Redis.
        program = Path(find_redis_server(CACHE))
    linked = subprocess.check_output(["ldd", program], text=True)
    _copy(program, folder / "bin" / program.name)
    for library in map(Path, re.findall(r"=> (\S+)", linked)):
        if library.is_relative_to(program.parents[1]):
            _copy(library, folder / "lib" / library.name)


def add_from_hub(model: str, pattern: str, folder: Path) -> Path:
    """Copy a model's matching files in the layout of the hub's cache, and return their folder in the kit."""
    hub = Path(constants.HF_HUB_CACHE)
    main = hub / f"models--{model.replace('/', '--')}" / "refs" / "main"
    snapshot = main.parents[1] / "snapshots" / main.read_text()
    for path in (main, *snapshot.glob(pattern)):
        _copy(path, folder / "hub" / path.relative_to(hub))
    return folder / "hub" / snapshot.relative_to(hub)


def add_recogniser(model: str, folder: Path) -> None:
    original = models.folder_of(model) / ORIGINAL
    add_from_hub(model, "*.txt", folder)
    round_weights(original, add_from_hub(model, "*.json", folder) / ROUNDED)


def add_small_models(folder: Path) -> None:
    models.fetch_small_models()
    for model, pattern in _SMALL_MODELS.items():
        add_from_hub(model, pattern, folder)
    shutil.copytree(CACHE / "models" / "resemblyzer", folder / "test-cache" / "models" / "resemblyzer")
    _copy(kokoro_voices() / "af_heart.bin", folder / "test-cache" / "kokoro-voices" / "af_heart.bin")


def add_source(folder: Path) -> None:
    listing = subprocess.check_output(
        ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT, text=True
    )
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            _copy(ROOT / name, folder / name)


def pack(contents: Path, out: Path) -> None:
    """Compress a folder and split it into chunks. Each archive has one chunk, the digests of all, and run.sh."""
    name = contents.name
    compressed = contents.with_suffix(".tar.gz")
    # Higher levels take several times as long over weights, and gain next to nothing.
    with tarfile.open(compressed, "w:gz", compresslevel=1) as stream:
        stream.add(contents, ".")
    chunks = []
    with compressed.open("rb") as file:
        while data := file.read(_MAX_CHUNK_BYTES):
            chunk = compressed.with_name(f"{name}.{len(chunks) + 1:02}")
            chunk.write_bytes(data)
            chunks.append(chunk)
    digests = compressed.with_name(f"{name}.sha256")
    digests.write_text(
        "".join(f"{hashlib.sha256(each.read_bytes()).hexdigest()}  {each.name}\n" for each in chunks)
    )
    for chunk in chunks:
        with tarfile.open(out / f"{chunk.name}.tar", "w") as archive:
            for path in (chunk, digests):
                archive.add(path, f"gpu-kit/{path.name}")
            archive.add(Path(__file__).with_name("run.sh"), "gpu-kit/run.sh")
    print(f"{out}/{name}.*.tar: {len(chunks)} archives, {compressed.stat().st_size / 2**20:.0f} MiB")


def _copy(path: Path, to: Path) -> None:
    to.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(path, to)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speech", type=Path)
    options = parser.parse_args()
    out = ROOT / "build" / "gpu-kit"
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        base = Path(scratch, "base")
        add_source(base / "source")
        add_wheels(base / "wheels")
        add_redis(base / "redis")
        if options.speech:
            for path in (options.speech / "clips").iterdir():
                _copy(path, base / "speech" / "clips" / path.name)
        pack(base, out)
        for kind, model in models.RECOGNISERS.items():
            add_recogniser(model, Path(scratch, kind, "models"))
            pack(Path(scratch, kind), out)
        add_small_models(Path(scratch, "small", "models"))
        pack(Path(scratch, "small"), out)
    print(
        "On the host, unpack each with `tar xf`, and run gpu-kit/run.sh. docs/gpu.md says what each step needs."
    )


if __name__ == "__main__":
    main()
