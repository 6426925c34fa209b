"""Times one kind's engine alone on a GPU, beside its peer. `make gpu-check` runs this for each kind."""

import argparse
import ctypes
import itertools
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

from gpu import models
from harness.corpus import RATE, read_samples
from harness.measuring import timed
from harness.report import print_table
from harness.synthesis import SENTENCES
from rig.kokoro import kokoro_voices
from rig.units import load, prepare, speech_work
from speechfleet.contract.requests import SpeakRequest
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.parakeet.engine import ParakeetInput
from speechfleet.worker.residency.probes import release_caches

_WINDOW_SECONDS = 30
_PEER_BATCH_SIZES = (16, 64)

#: Starts a batch of windows on a unit's engine, and returns what finishes it.
StartWindows = Callable[[Any, Sequence[Samples]], Callable[[], object]]


class Bench:
    def __init__(self, device: str, speech: Path | None, folder: Path) -> None:
        self.device, self.folder = device, folder
        # A run on the CPU is only a rehearsal, so it gets one window and one round.
        self.seconds, self.copies, self.rounds = (30, 1, 1) if device == "cpu" else (1920, 8, 3)
        recordings = [read_samples(clip.path) for clip in models.clips(speech)]
        self.samples = np.resize(np.concatenate(recordings), self.seconds * RATE)
        if device != "cpu":
            # A worker's audio lies in pinned memory too.
            self.samples = torch.from_numpy(self.samples).pin_memory().numpy()
        self.windows: list[Samples] = list(self.samples.reshape(-1, _WINDOW_SECONDS * RATE))

    def median_seconds(self, work: Callable[[], object]) -> float:
        """The median time after one round of warm-up. `work` must wait for the GPU's result before it returns."""
        work()
        return statistics.median(timed(work) for _ in range(self.rounds))

    def engine_rate(self, model: str, kind: str, start: StartWindows, **settings: object) -> float:
        """The seconds of audio that the unit's torch engine gets through in a second."""
        release_caches()
        unit = load(model, kind, self.device, engine="torch", awaits_compiling=True, **settings)
        windows = self.windows * self.copies
        size = unit.engine.batch_seconds // _WINDOW_SECONDS

        def run_all() -> None:
            # As in a worker, a batch starts before the last one is finished, and the results are dropped.
            finish: Callable[[], object] = list
            for first in range(0, len(windows), size):
                following = start(unit, windows[first : first + size])
                finish()
                finish = following
            finish()

        return self.copies * self.seconds / self.median_seconds(run_all)


def whisper(bench: Bench) -> None:
    def run(unit: Any, windows: Sequence[Samples]) -> object:
        engine = unit.engine
        prompt = unit.processor.vocabulary.prompt([], "en", translate=False)
        return engine.generate(
            engine.encode(list(map(engine.features, windows)), short=True), [prompt] * len(windows), 0
        )

    model = models.recogniser("whisper", bench.device)
    own = bench.engine_rate(model, "whisper", lambda *batch: partial(run, *batch))
    _print_own(model, own)
    release_caches()
    try:
        _print_peer("faster-whisper", _faster_whisper(bench, model), own, "2")
    except (RuntimeError, ValueError) as error:
        print(f"\nfaster-whisper can't run: {error}")


def parakeet(bench: Bench) -> None:
    def start(unit: Any, windows: Sequence[Samples]) -> Callable[[], object]:
        return unit.start(list(map(ParakeetInput, windows)))

    model = models.recogniser("parakeet", bench.device)
    own = bench.engine_rate(model, "parakeet", start)
    _print_own(model, own, "24,000 on an H200")
    _print_peer("torch, not compiled", bench.engine_rate(model, "parakeet", start, compile=False), own)
    release_caches()
    _print_peer("transformers", _transformers(bench, models.folder_of(model)), own, "3")


def kokoro(bench: Bench) -> None:
    unit = load(models.KOKORO, "kokoro", bench.device, voices_dir=str(kokoro_voices()), awaits_compiling=True)
    items = prepare(unit, speech_work(SpeakRequest(text=" ".join(SENTENCES)), "af_heart"))
    lines = [piece.input for _, piece in items]
    rate = items[0][0].sample_rate
    lines = lines[:2] if bench.device == "cpu" else lines * (unit.batch_size // len(lines))
    seconds = sum(len(audio.samples) for audio in itertools.chain(*unit.run(lines))) / rate
    ways = {"One sentence at a time": [[line] for line in lines], f"{len(lines)} to a batch": [lines]}
    times = {
        name: bench.median_seconds(lambda batches=batches: list(map(unit.run, batches)))
        for name, batches in ways.items()
    }
    print("Kokoro's engine alone:\n")
    print_table(
        ("Engine", "Audio s per s"), [[name, f"{seconds / each:.0f}"] for name, each in times.items()]
    )


def _faster_whisper(bench: Bench, model: str) -> float:
    """faster-whisper's audio seconds a second. It gets samples that are already cut, so it runs no VAD."""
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
        segments, _ = peer.transcribe(
            bench.samples, "en", beam_size=1, temperature=0, clip_timestamps=cuts, batch_size=size
        )
        return list(segments)

    return bench.seconds / bench.median_seconds(partial(run, _best_batch_size(run)))


def _load_cublas_12() -> None:
    """Load pip's cuBLAS 12 by its path, since faster-whisper looks for the library by name alone."""
    for name in ("libcublasLt.so.12", "libcublas.so.12"):
        for path in (Path(folder, "nvidia", "cublas", "lib", name) for folder in sys.path):
            if path.exists():
                ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
                break


def _transformers(bench: Bench, folder: Path) -> float:
    """transformers' audio seconds a second. Its spectrograms are made beforehand, and aren't timed."""
    warnings.filterwarnings("ignore", "Using the model-agnostic default")
    has_bfloat16 = bench.device != "cpu" and torch.cuda.get_device_capability(bench.device)[0] >= 8
    dtype = torch.bfloat16 if has_bfloat16 else torch.float32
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

    return bench.seconds / bench.median_seconds(partial(run, _best_batch_size(run)))


def _best_batch_size(run: Callable[[int], object]) -> int:
    """The peer's best batch size, of those that fit."""

    def seconds(size: int) -> float:
        try:
            return timed(partial(run, size))
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            return float("inf")

    seconds(_PEER_BATCH_SIZES[0])  # Warm up.
    return min(_PEER_BATCH_SIZES, key=seconds)


def _print_own(model: str, rate: float, target: str = "") -> None:
    """Print our rate before the peer runs, so that the report has it even if the step times out."""
    print(f"{model}, the engine alone:\n")
    print(
        f"| Engine | Audio s per s | Ours against it | Target |\n{'|---' * 4}|\n| torch | {rate:.0f} | | {target} |"
    )


def _print_peer(name: str, rate: float, own: float, target: str = "") -> None:
    print(f"| {name} | {rate:.0f} | {own / rate:.2f} | {target} |")


def main() -> None:
    kinds = {each.__name__: each for each in (whisper, parakeet, kokoro)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--speech", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        kinds[options.kind](Bench(options.device, options.speech, Path(scratch)))


if __name__ == "__main__":
    main()
