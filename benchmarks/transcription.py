"""The whole fleet against faster-whisper in this process, on the same model and machine, in one run.

make bench SPEECH=/path/to/speech [ARGS="--model openai/whisper-small --rounds 1"]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

from corpus import Clip, error_rate, joined, read_set
from ctranslate2.converters import TransformersConverter
from faster_whisper import BatchedInferencePipeline, WhisperModel

from speechfleet.client import Fleet
from speechfleet.worker.threads import usable_cores
from speechfleet.worker.units.hub import model_folder

Contender = Callable[[list[Clip], str | None], list[str]]
OURS = "speechfleet"


def convert_for_peer(model: str, folder: Path) -> str:
    source = model_folder(model, None, lambda *_: None)
    copied = ["tokenizer.json", "preprocessor_config.json"]
    TransformersConverter(str(source), copy_files=copied).convert(str(folder), quantization="int8")
    return str(folder)


def peer_settings(model: str, folder: Path) -> dict[str, Contender]:
    """Each way to run faster-whisper in int8, greedily, with no temperature fallback to slow it."""
    convert_for_peer(model, folder)
    cores = usable_cores()
    whole = WhisperModel(str(folder), "cpu", compute_type="int8", cpu_threads=cores)
    replicas = WhisperModel(str(folder), "cpu", compute_type="int8", cpu_threads=1, num_workers=cores)

    def contender(
        engine: WhisperModel | BatchedInferencePipeline, threads: int, **options: object
    ) -> Contender:
        def one(clip: Clip, language: str | None) -> str:
            segments, _ = engine.transcribe(str(clip.path), language, beam_size=1, temperature=0, **options)
            return "".join(segment.text for segment in segments)

        def run(clips: list[Clip], language: str | None) -> list[str]:
            with ThreadPoolExecutor(threads) as pool:
                return list(pool.map(lambda clip: one(clip, language), clips))

        return run

    return {
        "sequential": contender(whole, 1),
        "batched": contender(BatchedInferencePipeline(whole), 1, batch_size=16),
        "a replica per core": contender(replicas, cores, without_timestamps=True),
    }


def compare(
    name: str, clips: list[Clip], language: str | None, contenders: dict[str, Contender], rounds: int
) -> str:
    """Every setting runs once. Then the fleet and the peer's fastest take turns, and the median ratio counts."""
    seconds: dict[str, list[float]] = {}
    errors = {}

    def run(label: str) -> None:
        start = time.perf_counter()
        heard = contenders[label](clips, language)
        seconds.setdefault(label, []).append(time.perf_counter() - start)
        errors[label] = error_rate(clips, heard)
        print(f"{name}, {label}: {seconds[label][-1]:.1f} s, {errors[label]:.2f}% errors", file=sys.stderr)

    peers = [label for label in contenders if label != OURS and (len(clips) > 1 or "replica" not in label)]
    for label in [*peers, OURS]:
        run(label)
    fastest = min(peers, key=lambda label: seconds[label][0])
    for _ in range(rounds - 1):
        run(fastest)
        run(OURS)
    audio = sum(clip.seconds for clip in clips)
    ratio = statistics.median(
        theirs / ours for theirs, ours in zip(seconds[fastest], seconds[OURS], strict=True)
    )
    speed = {label: audio / statistics.median(seconds[label]) for label in (OURS, fastest)}
    return (
        f"| {name} | {speed[OURS]:.1f} | {speed[fastest]:.1f}, {fastest} | {ratio:.2f} | {errors[OURS]:.2f} "
        f"| {errors[fastest]:.2f} | {min(errors[label] for label in peers):.2f} |"
    )


def help_seconds() -> float:
    command = [str(Path(sys.executable).with_name("speechfleet")), "--help"]
    times = []
    for _ in range(9):
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("clips", "chapters", "meetings", "languages"))
    options = parser.parse_args()
    if not (options.speech / "clips").is_dir():
        parser.error("give the folder of labelled speech: make bench SPEECH=/path/to/speech")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ |= {"SPEECHFLEET_DATA_DIR": str(folder / "data"), "SPEECHFLEET_DEVICE": "cpu"}
        os.environ["SPEECHFLEET_UNITS__ASR__MODEL"] = options.model
        clips = read_set(options.speech / "clips")
        work = [
            ("clips", clips, "en", options.rounds),
            (
                "chapters",
                [joined(read_set(options.speech / "chapters"), folder / "all.wav")],
                "en",
                options.rounds,
            ),
            ("meetings", read_set(options.speech / "meetings"), "en", 1),
            ("languages", read_set(options.speech / "languages"), None, 1),
        ]
        contenders = peer_settings(options.model, folder / "peer")
        with Fleet() as fleet:

            def ours(clips: list[Clip], language: str | None) -> list[str]:
                jobs = [fleet.transcribe(clip.path, language=language) for clip in clips]
                return [job.result().text for job in jobs]

            contenders[OURS] = ours
            for warm_up in contenders.values():
                warm_up(clips[:2], "en")
            rows = [
                compare(name, each, language, contenders, rounds)
                for name, each, language, rounds in work
                if options.only in (None, name)
            ]
    print(f"{options.model}, {usable_cores()} cores, faster-whisper {version('faster-whisper')}\n")
    print("| Work | Audio s per s | Peer's fastest | Ratio | Errors, % | That peer's | Peer's fewest |")
    print("|---|---|---|---|---|---|---|", *rows, sep="\n")
    print(f"\n`speechfleet --help`: {help_seconds():.2f} s")


if __name__ == "__main__":
    main()
