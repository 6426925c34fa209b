"""The engines alone on a GPU, beside their peers. `make gpu-check` runs each part."""

import argparse
import ctypes
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from ctranslate2.converters import TransformersConverter
from faster_whisper import BatchedInferencePipeline, WhisperModel
from harness.corpus import RATE, read_samples
from harness.measuring import timed
from harness.report import print_table
from harness.synthesis import SENTENCES

from gpu import models
from rig.kokoro import kokoro_voices
from rig.units import load, prepare, speech_work
from speechfleet.contract.requests import SpeakRequest
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.residency.probes import release_caches

_WINDOW_SECONDS = 30
_PEER_BATCHES = (16, 64)

#: Puts windows through a unit's engine.
Run = Callable[[Any, Sequence[Samples]], object]


class Bench:
    def __init__(self, device: str, speech: Path | None, folder: Path) -> None:
        self.device, self.folder = device, folder
        # The CPU only rehearses.
        self.seconds, self.copies, self.rounds = (30, 1, 1) if device == "cpu" else (1920, 6, 3)
        sounds = [read_samples(clip.path) for clip in models.clips(speech)]
        self.samples = np.resize(np.concatenate(sounds), self.seconds * RATE)
        self.windows: list[Samples] = list(self.samples.reshape(-1, _WINDOW_SECONDS * RATE))

    def median_seconds(self, work: Callable[[], object]) -> float:
        """After a round to warm up. Each work ends by waiting for its result."""
        work()
        return statistics.median(timed(work) for _ in range(self.rounds))

    def engine_rate(self, model: str, kind: str, run: Run) -> float:
        release_caches()
        unit = load(model, kind, self.device, engine="torch", window_seconds=_WINDOW_SECONDS)
        windows, size = self.windows * self.copies, unit.engine.batch_seconds // _WINDOW_SECONDS

        def run_all() -> None:
            # The results are dropped, as a worker drops them.
            for first in range(0, len(windows), size):
                run(unit, windows[first : first + size])

        return self.copies * self.seconds / self.median_seconds(run_all)


def whisper(bench: Bench) -> None:
    def run(unit: Any, windows: Sequence[Samples]) -> object:
        engine, prompt = unit.engine, unit.processor.vocabulary.prompt([], "en", translate=False)
        return engine.generate(
            engine.encode(list(map(engine.features, windows)), short=True), [prompt] * len(windows), 0
        )

    model = models.recogniser("whisper", bench.device)
    _print_own(model, own := bench.engine_rate(model, "whisper", run))
    release_caches()
    try:
        _print_peer("faster-whisper", _faster_whisper(bench, model), own, 2)
    except (RuntimeError, ValueError) as error:
        print(f"\nfaster-whisper can't run: {error}")


def parakeet(bench: Bench) -> None:
    def run(unit: Any, windows: Sequence[Samples]) -> object:
        return unit.engine.search(unit.engine.encode(windows))

    model = models.recogniser("parakeet", bench.device)
    _print_own(model, own := bench.engine_rate(model, "parakeet", run))
    release_caches()
    _print_peer("transformers", _transformers(bench, models.folder_of(model)), own, 3)


def kokoro(bench: Bench) -> None:
    unit = load(models.KOKORO, "kokoro", bench.device, voices_dir=str(kokoro_voices()))
    items = prepare(unit, speech_work(SpeakRequest(text=" ".join(SENTENCES)), "af_heart"))
    lines, rate = [piece.input for _, piece in items], items[0][0].sample_rate
    lines = lines[:2] if bench.device == "cpu" else lines * (unit.batch_size // len(lines))
    seconds = sum(len(sound.samples) for own in unit.run(lines) for sound in own) / rate
    ways = {"One sentence at a time": [[line] for line in lines], f"{len(lines)} to a batch": [lines]}
    times = {
        name: bench.median_seconds(lambda own=own: list(map(unit.run, own))) for name, own in ways.items()
    }
    print("Kokoro's engine alone:\n")
    print_table(
        ("Engine", "Audio s per s"), [[name, f"{seconds / each:.0f}"] for name, each in times.items()]
    )


def _faster_whisper(bench: Bench, model: str) -> float:
    """It is given the decoded sound, already cut, so it needs no voice activity model."""
    _load_cublas_12()
    kind, _, index = bench.device.partition(":")
    precision = "int8" if kind == "cpu" else "float16"
    copied = ["tokenizer.json", "preprocessor_config.json"]
    converter = TransformersConverter(str(models.folder_of(model)), copy_files=copied)
    converted = converter.convert(str(bench.folder / "faster-whisper"), quantization="float16")
    peer = BatchedInferencePipeline(WhisperModel(converted, kind, int(index or 0), precision))
    cuts = [
        {"start": start, "end": start + _WINDOW_SECONDS} for start in range(0, bench.seconds, _WINDOW_SECONDS)
    ]

    def run(size: int) -> object:
        return list(
            peer.transcribe(
                bench.samples, "en", beam_size=1, temperature=0, clip_timestamps=cuts, batch_size=size
            )[0]
        )

    return bench.seconds / bench.median_seconds(partial(run, _fastest(run)))


def _load_cublas_12() -> None:
    """faster-whisper looks for it by name alone, so pip's copy is loaded first, by its path."""
    for name in ("libcublasLt.so.12", "libcublas.so.12"):
        for path in (Path(folder, "nvidia", "cublas", "lib", name) for folder in sys.path):
            if path.exists():
                ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
                break


def _transformers(bench: Bench, folder: Path) -> float:
    """Its spectrograms are made beforehand, and don't count."""
    warnings.filterwarnings("ignore", "Using the model-agnostic default")
    is_half = bench.device != "cpu" and torch.cuda.get_device_capability(bench.device)[0] >= 8
    dtype = torch.bfloat16 if is_half else torch.float32
    network = transformers.ParakeetForTDT.from_pretrained(folder, dtype=dtype).to(bench.device)
    extractor = transformers.ParakeetFeatureExtractor.from_pretrained(folder)
    inputs = extractor(bench.windows, sampling_rate=RATE, return_tensors="pt").to(bench.device, dtype)

    def run(size: int) -> object:
        batches = (
            {key: each[first : first + size] for key, each in inputs.items()}
            for first in range(0, len(bench.windows), size)
        )
        return [
            network.generate(**batch, return_dict_in_generate=True).sequences.tolist() for batch in batches
        ]

    return bench.seconds / bench.median_seconds(partial(run, _fastest(run)))


def _fastest(run: Callable[[int], object]) -> int:
    """The peer's best batch size, of those that fit."""

    def seconds(size: int) -> float:
        try:
            return timed(partial(run, size))
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            return float("inf")

    seconds(_PEER_BATCHES[0])
    return min(_PEER_BATCHES, key=seconds)


def _print_own(model: str, rate: float) -> None:
    """Before the peer runs, so that a step which runs out of time keeps it."""
    print(f"{model}, the engine alone:\n")
    print(f"| Engine | Audio s per s | Ours against it | Target |\n{'|---' * 4}|\n| torch | {rate:.0f} | | |")


def _print_peer(name: str, rate: float, own: float, target: int) -> None:
    print(f"| {name} | {rate:.0f} | {own / rate:.2f} | {target} |")


def main() -> None:
    parts = {each.__name__: each for each in (whisper, parakeet, kokoro)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--speech", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[options.part](Bench(options.device, options.speech, Path(scratch)))


if __name__ == "__main__":
    main()
