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
from gpu.weights import ROUNDED, WHOLE, round_weights
from rig import CACHE, ROOT
from rig.kokoro import MODEL as KOKORO
from rig.kokoro import kokoro_voices
from speechfleet.client.embedded.redis_server import find_redis_server

_PYTHON = "3.12"
_EXTRAS = ("worker", "piper", "kokoro")
_TOOLS = (
    "faster-whisper",
    "hypothesis",
    "jiwer",
    "pip",
    "pytest-timeout",
    "setuptools",
    "whisper-normalizer",
)
#: The host has these. py-rattler only installs Redis, which the kit has.
_LEFT_OUT = ("numpy", "onnxruntime", "py-rattler", "torch", "torchaudio")
_SMALL_MODELS = {
    models.TINY: "*",
    "onnx-community/pyannote-segmentation-3.0": "onnx/model.onnx",
    "rhasspy/piper-voices": "en/en_US/ljspeech/medium/*",
    KOKORO: "**/*.*",
}
_PIECE_BYTES = 58 * 2**20
_PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")


def needed() -> list[Distribution]:
    """At the versions that are installed here, which the tests have passed with."""
    found: dict[str, Distribution] = {}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    optional = (each for extra in _EXTRAS for each in project["optional-dependencies"][extra])
    seen, pending = set(), list(map(Requirement, (*project["dependencies"], *optional, *_TOOLS)))
    while pending:
        name, extras = canonicalize_name((wanted := pending.pop()).name), frozenset(wanted.extras)
        if name not in _LEFT_OUT and (name, extras) not in seen:
            seen.add((name, extras))
            found[name] = distribution(name)
            for each in map(Requirement, found[name].requires or ()):
                facts = (
                    {"extra": extra, "python_version": _PYTHON, "python_full_version": f"{_PYTHON}.3"}
                    for extra in ("", *extras)
                )
                pending += [each] if not each.marker or any(map(each.marker.evaluate, facts)) else []
    return list(found.values())


def download(names: Iterable[str], folder: Path) -> None:
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 36))]
    target = [f"--python-version={_PYTHON}", *(f"--platform={tag}_{platform.machine()}" for tag in tags)]
    subprocess.run(
        [*_PIP, "download", "--no-deps", "--only-binary=:all:", *target, "-d", folder, *names], check=True
    )


def add_wheels(folder: Path) -> None:
    pure: dict[bool, list[str]] = {True: [], False: []}
    for each in needed():
        pure["none-any" in (each.read_text("WHEEL") or "")].append(f"{each.name}=={each.version}")
    # Some pure packages have no wheel of their own.
    subprocess.run([*_PIP, "wheel", "--no-deps", "-w", folder, *pure[True]], check=True)
    download(pure[False], folder)


def add_redis(folder: Path) -> None:
    """conda-forge's, which runs on any Linux, with the libraries that it brings."""
    with mock.patch.dict(os.environ, PATH=""):  # Not this machine's own
        program = Path(find_redis_server(CACHE))
    linked = subprocess.check_output(["ldd", program], text=True)
    own = [
        Path(each)
        for each in re.findall(r"=> (\S+)", linked)
        if Path(each).is_relative_to(program.parents[1])
    ]
    for path, place in ((program, "bin"), *((each, "lib") for each in own)):
        (folder / place).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / place)


def add_from_hub(model: str, pattern: str, folder: Path) -> Path:
    """In the layout of the hub's cache. Returns the folder that has the model's files."""
    hub = Path(constants.HF_HUB_CACHE)
    main = hub / f"models--{model.replace('/', '--')}" / "refs" / "main"
    snapshot = main.parents[1] / "snapshots" / main.read_text()
    for path in (main, *snapshot.glob(pattern)):
        _copy(path, folder / "hub" / path.relative_to(hub))
    return folder / "hub" / snapshot.relative_to(hub)


def add_recogniser(model: str, folder: Path) -> None:
    whole = models.folder_of(model) / WHOLE
    add_from_hub(model, "*.txt", folder)
    round_weights(whole, add_from_hub(model, "*.json", folder) / ROUNDED)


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
    """One compressed stream, in pieces. Each archive has a piece, the digests of all, and the script."""
    name, whole, pieces = contents.name, contents.with_suffix(".tar.gz"), []
    # Higher levels take several times as long over weights, and gain next to nothing.
    with tarfile.open(whole, "w:gz", compresslevel=1) as stream:
        stream.add(contents, ".")
    with whole.open("rb") as file:
        while data := file.read(_PIECE_BYTES):
            pieces.append(piece := whole.with_name(f"{name}.{len(pieces) + 1:02}"))
            piece.write_bytes(data)
    digests = whole.with_name(f"{name}.sha256")
    digests.write_text(
        "".join(f"{hashlib.sha256(each.read_bytes()).hexdigest()}  {each.name}\n" for each in pieces)
    )
    for piece in pieces:
        with tarfile.open(out / f"{piece.name}.tar", "w") as archive:
            for path in (piece, digests):
                archive.add(path, f"gpu-kit/{path.name}")
            archive.add(ROOT / "benchmarks" / "gpu" / "run.sh", "gpu-kit/run.sh")
    print(f"{out}/{name}.*.tar: {len(pieces)} archives, {whole.stat().st_size / 2**20:.0f} MiB")


def _copy(path: Path, to: Path) -> None:
    to.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(path, to)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speech", type=Path)
    options = parser.parse_args()
    shutil.rmtree(out := ROOT / "build" / "gpu-kit", ignore_errors=True)
    out.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        base = Path(scratch, "base")
        add_source(base / "source")
        add_wheels(base / "wheels")
        add_redis(base / "redis")
        for path in (options.speech / "clips").iterdir() if options.speech else ():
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
