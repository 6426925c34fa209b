"""The engines and the fleet on a card, beside their peers. `make gpu-check` runs each part."""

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

import gpu_models
import torch
import transformers
from corpus import RATE, Clip, error_rate, joined, repeated, sound_of
from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio
from gpu_models import CACHE, Model
from report import print_table
from speech import SENTENCES
from stand import stand, timed

from rig.kokoro import kokoro_voices
from rig.units import load, text_part, transcribe, works
from speechfleet.contract.requests import SpeakRequest
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.devices.cpu import usable_cores
from speechfleet.worker.residency.probes import release_caches

_ROUNDS, _WINDOW_SECONDS = 3, 30
_PEER_BATCHES = (16, 64)
_FLEET_SHARE = 0.8

#: Puts windows through a unit's engine.
Run = Callable[[Any, Sequence[Samples]], object]


class Bench:
    def __init__(self, device: str, speech: Path | None, folder: Path) -> None:
        self.device, self.clips = device, gpu_models.clips(speech)
        # The CPU only rehearses.
        self.seconds, self.copies = (60, 1) if device == "cpu" else (1920, 6)
        self.talk = repeated(
            sound_of(joined(self.clips, folder / "clips.wav")), self.seconds, folder / "talk.wav"
        )
        self.samples = decode_audio(str(self.talk.path))
        self.windows: list[Samples] = list(self.samples.reshape(-1, _WINDOW_SECONDS * RATE))

    def rate(self, work: Callable[[], object], copies: int = 1) -> float:
        """Audio seconds a second: the median round, after one to warm up. Each work ends by waiting for its result."""
        work()
        return copies * self.seconds / statistics.median(timed(work) for _ in range(_ROUNDS))

    def load(self, model: Model, kind: str, engine: str) -> Any:
        release_caches()
        return load(model.folder, kind, self.device, engine=engine, window_seconds=_WINDOW_SECONDS)

    def unit_rates(self, model: Model, kind: str, engine: str, run: Run) -> list[float]:
        """Of the engine alone, of the host's cores if each prepared as fast as one does, and of the fleet."""
        rates = self._rates_alone(self.load(model, kind, engine), run)
        release_caches()
        with stand(units=()) as site:
            own = {"kind": kind, "model": model.folder, "engine": engine, "window_seconds": _WINDOW_SECONDS}
            settings = {f"units__timed__{key}": str(value) for key, value in own.items()}
            site.worker(plain=False, device=self.device, data_dir=str(CACHE), **settings)

            def through_fleet() -> None:
                send = partial(site.fleet.transcribe, self.talk.path, unit="timed", language="en")
                if not all(job.result().text for job in [send() for _ in range(self.copies)]):
                    raise RuntimeError("a transcript is empty")

            return [*rates, self.rate(through_fleet, self.copies)]

    def _rates_alone(self, unit: Any, run: Run) -> tuple[float, float]:
        windows, size = self.windows * self.copies, unit.engine.batch_seconds // _WINDOW_SECONDS
        batches = [windows[first : first + size] for first in range(0, len(windows), size)]

        def run_all() -> None:
            # The results are dropped, as a worker drops them.
            for batch in batches:
                run(unit, batch)

        alone = self.rate(run_all, self.copies)
        head = repeated(sound_of(self.talk), min(300, self.seconds), self.talk.path.with_stem("head"))
        seconds = timed(
            lambda: [list(unit.prepare(each.request, each.part, ())) for each in works(head.path)]
        )
        return alone, usable_cores() * head.seconds / seconds


def errors(bench: Bench) -> None:
    unit = bench.load(model := gpu_models.real_whisper(bench.device), "whisper", "torch")
    heard = [transcribe(unit, clip.path, language="en").text for clip in bench.clips]
    print(f"Word errors of {model.label}, on {_describe(bench.clips)}: {error_rate(bench.clips, heard):.2f}%")


def whisper(bench: Bench) -> None:
    def run(unit: Any, windows: Sequence[Samples]) -> object:
        engine, prompt = unit.engine, unit._vocabulary.prompt([], "en", translate=False)
        return engine.generate(
            engine.encode(list(map(engine.features, windows)), short=True), [prompt] * len(windows), 0
        )

    model, peer = gpu_models.whisper(bench.device), None
    print(f"Whisper: {model.label}.\n")
    try:
        peer = _faster_whisper(bench, model)
    except (RuntimeError, ValueError) as error:
        print(f"faster-whisper can't run: {error}\n")
    _print_peer("faster-whisper", peer, 2)
    _print_rates("torch", bench.unit_rates(model, "whisper", "torch", run), peer)


def parakeet(bench: Bench) -> None:
    def run(unit: Any, windows: Sequence[Samples]) -> object:
        return unit.engine.search(unit.engine.encode(windows))

    model = gpu_models.parakeet(bench.device)
    print(f"Parakeet: {model.label}.\n")
    _print_peer("transformers", peer := _transformers(bench, model), 3)
    _print_rates("torch", bench.unit_rates(model, "parakeet", "torch", run), peer)


def kokoro(bench: Bench) -> None:
    unit = load(gpu_models.KOKORO, "kokoro", bench.device, voices_dir=str(kokoro_voices()))
    request = SpeakRequest(text=" ".join(SENTENCES))
    lines = list(unit.prepare(request, text_part(request, 0, "af_heart"), []))
    lines = lines[:2] if bench.device == "cpu" else lines * (unit.batch_size // len(lines))
    seconds = (
        sum(len(sound.samples) for own in unit.synthesize(lines) for sound in own) / lines[0].sample_rate
    )
    ways = {"One sentence at a time": [[line] for line in lines], f"{len(lines)} to a batch": [lines]}
    times = {
        name: statistics.median(
            timed(lambda own=own: list(map(unit.synthesize, own))) for _ in range(_ROUNDS)
        )
        for name, own in ways.items()
    }
    print("Kokoro, with its real weights:\n")
    print_table(
        ("Engine", "Audio s per s"), [[name, f"{seconds / each:.0f}"] for name, each in times.items()]
    )


def _faster_whisper(bench: Bench, model: Model) -> float:
    """It is given the decoded sound, already cut, so it needs no voice activity model."""
    _load_cublas_12()
    kind, _, index = bench.device.partition(":")
    precision = "int8" if kind == "cpu" else "float16"
    peer = BatchedInferencePipeline(
        WhisperModel(gpu_models.peer_folder(model), kind, int(index or 0), precision)
    )
    cuts = [
        {"start": start, "end": start + _WINDOW_SECONDS} for start in range(0, bench.seconds, _WINDOW_SECONDS)
    ]

    def run(size: int) -> object:
        return list(
            peer.transcribe(
                bench.samples, "en", beam_size=1, temperature=0, clip_timestamps=cuts, batch_size=size
            )[0]
        )

    return bench.rate(partial(run, _fastest(run)))


def _load_cublas_12() -> None:
    """faster-whisper looks for it by name alone, so pip's copy is loaded first, by its path."""
    for name in ("libcublasLt.so.12", "libcublas.so.12"):
        for path in (Path(folder, "nvidia", "cublas", "lib", name) for folder in sys.path):
            if path.exists():
                ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
                break


def _transformers(bench: Bench, model: Model) -> float:
    """Its spectrograms are made beforehand, and don't count."""
    warnings.filterwarnings("ignore", "Using the model-agnostic default")
    is_half = bench.device != "cpu" and torch.cuda.get_device_capability(bench.device)[0] >= 8
    dtype = torch.bfloat16 if is_half else torch.float32
    network = transformers.ParakeetForTDT.from_pretrained(model.folder, dtype=dtype).to(bench.device)
    extractor = transformers.ParakeetFeatureExtractor.from_pretrained(model.folder)
    inputs = extractor(bench.windows, sampling_rate=RATE, return_tensors="pt").to(bench.device, dtype)

    def run(size: int) -> object:
        batches = (
            {key: each[first : first + size] for key, each in inputs.items()}
            for first in range(0, len(bench.windows), size)
        )
        return [
            network.generate(**batch, return_dict_in_generate=True).sequences.tolist() for batch in batches
        ]

    return bench.rate(partial(run, _fastest(run)))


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


def _print_peer(name: str, rate: float | None, target: int) -> None:
    """Each row is printed once it is measured, so that a step which runs out of time keeps what it has."""
    print(f"| Audio s per s | Engine | Ratio (target {target}) | Host's cores | Fleet | Ratio |", end=" ")
    print(f"Of the lower limit (target {_FLEET_SHARE:.0%}) |\n{'|---' * 7}|")
    if rate:
        print(f"| {name} | {rate:.0f} {'| ' * 5}|")


def _print_rates(engine: str, rates: Sequence[float], peer: float | None) -> None:
    alone, host, fleet = rates
    first, second = (f"{each / peer:.2f}" if peer else "" for each in (alone, fleet))
    print(
        f"| {engine} | {alone:.0f} | {first} | {host:.0f} | {fleet:.0f} | {second} | {fleet / min(alone, host):.0%} |"
    )


def _describe(clips: Sequence[Clip]) -> str:
    return f"{len(clips)} clips of {sum(clip.seconds for clip in clips):.0f} s in all"


def main() -> None:
    parts = {each.__name__: each for each in (errors, whisper, parakeet, kokoro)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--speech", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[options.part](Bench(options.device, options.speech, Path(scratch)))


if __name__ == "__main__":
    main()
