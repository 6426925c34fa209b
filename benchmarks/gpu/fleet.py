"""Times one worker with a real recogniser, from files to transcripts. `make gpu-check` runs this for each one."""

import argparse
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pynvml
from spellchecker import SpellChecker

from gpu import models
from gpu.compiled import FUNCTIONS, print_fast_paths, run_until_adopted
from harness.corpus import Clip, error_rate
from harness.measuring import worker_processes
from harness.recordings import copies, long_mp3, looped_wav
from harness.testbed import Testbed, open_testbed
from rig import CACHE
from speechfleet.contract.limits import MAX_KEYWORDS
from speechfleet.host.gpus import find_gpus

_UNIT = "timed"
_CLIP_SECONDS = 7
#: The pause before each job that is timed on an idle worker.
_IDLE_SECONDS = 0.2
_NVML_POLL_SECONDS = 0.05


class Sizes(NamedTuple):
    mp3s: int
    clips: int
    #: How many WAVs are sent together, and how many with `diarize`. They are as long as the MP3s.
    wavs: int = 0
    diarized: int = 0
    mp3_seconds: int = 1800
    lone_mp3_seconds: int = 3600
    rounds: int = 3
    idle_rounds: int = 15


#: The inputs are sized to give an H100 several seconds of work in each round.
_SIZES = {"parakeet": Sizes(mp3s=24, clips=8000, wavs=24, diarized=6), "whisper": Sizes(mp3s=6, clips=2000)}
_REHEARSAL = Sizes(
    mp3s=2, clips=8, wavs=2, diarized=1, mp3_seconds=20, lone_mp3_seconds=40, rounds=1, idle_rounds=1
)


class Targets(NamedTuple):
    mp3s: str
    lone_mp3: str = ""
    idle_clip: str = ""
    clips: str = ""


_TARGETS = {"parakeet": Targets("8,000", "0.8", "40", "800"), "whisper": Targets("3,000")}


class Measurement(NamedTuple):
    #: The median round's time.
    seconds: float
    #: The worst round's word error rate, in per cent.
    errors: float
    #: The GPU's mean utilisation, in per cent.
    busy: float | None


#: Takes files, and returns the transcript of each.
TranscribeFiles = Callable[[Sequence[Clip]], list[str]]


@contextmanager
def open_gpu_testbed() -> Iterator[Testbed]:
    """A testbed whose workers find the tests' converted and compiled models."""
    with open_testbed(units=()) as testbed:
        (testbed.folder / "data").mkdir(exist_ok=True)
        (CACHE / "models").mkdir(exist_ok=True)
        (testbed.folder / "data" / "models").symlink_to(CACHE / "models")
        yield testbed


def transcribe(testbed: Testbed, files: Sequence[Clip], **fields: object) -> list[str]:
    jobs = [testbed.fleet.transcribe(file.path.as_uri(), unit=_UNIT, **fields) for file in files]
    return [job.result().text for job in jobs]


def transcribe_folder(testbed: Testbed, files: Sequence[Clip]) -> list[str]:
    """Transcribe with the `speechfleet batch` command, so that its start-up is timed too."""
    out = testbed.batch(files[0].path.parent, "--unit", _UNIT)
    return [(out / f"{file.path.stem}.txt").read_text(encoding="utf-8") for file in files]


@contextmanager
def busy_shares(device: str) -> Iterator[list[int]]:
    """Yield a list that fills with NVML's readings of GPU utilisation. It stays empty if NVML has none."""
    shares: list[int] = []
    is_over = threading.Event()

    def poll(uuid: str) -> None:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            while not is_over.wait(_NVML_POLL_SECONDS):
                shares.append(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)

    if device != "cpu":
        uuid = find_gpus()[int(device.partition(":")[2])].uuid
        threading.Thread(target=poll, args=(uuid,), daemon=True).start()
    try:
        yield shares
    finally:
        is_over.set()


def measure(
    work: TranscribeFiles, files: Sequence[Clip], rounds: int, device: str, pause: float = 0
) -> Measurement:
    times, transcripts = [], []
    with busy_shares(device) as shares:
        for _ in range(rounds):
            time.sleep(pause)
            start = time.perf_counter()
            transcripts.append(work(files))
            times.append(time.perf_counter() - start)
    errors = max(error_rate(list(files), each) for each in transcripts)
    return Measurement(statistics.median(times), errors, statistics.fmean(shares) if shares else None)


def print_row(name: str, figure: str, target: str, measured: Measurement) -> None:
    """Print and flush a row, so that the report has it even if the step times out later."""
    busy = "" if measured.busy is None else f"{measured.busy:.0f}%"
    print(f"| {name} | {figure} | {target} | {measured.errors:.2f}% | {busy} |", flush=True)


def print_rate(
    name: str,
    target: str,
    work: TranscribeFiles,
    files: Sequence[Clip],
    rounds: int,
    device: str,
    plain: float = 0,
) -> float:
    """Print and return the audio seconds a second. The row also has their ratio to the `plain` rate, if given."""
    measured = measure(work, files, rounds, device)
    rate = sum(each.seconds for each in files) / measured.seconds
    print_row(name, f"{rate:,.0f}" + (f", {rate / plain:.2f} of plain" if plain else ""), target, measured)
    return rate


def print_features(testbed: Testbed, wavs: Sequence[Clip], sizes: Sizes, device: str) -> None:
    """Parakeet from WAVs, plain and with each feature."""
    words = sorted(word for word in SpellChecker().word_frequency if word.isalpha() and len(word) > 5)
    keywords = random.Random(0).sample(words, MAX_KEYWORDS)
    plainly = partial(transcribe, testbed)
    with_words, with_keywords, with_speakers = (
        partial(plainly, **fields) for fields in ({"words": True}, {"keywords": keywords}, {"diarize": True})
    )
    name = f"{len(wavs)} WAVs of {wavs[0].seconds:,.0f} s, audio s per s"
    plain = print_rate(name, "15,000", plainly, wavs, sizes.rounds, device)
    print_rate("The same with `words`", "0.9", with_words, wavs, sizes.rounds, device, plain)
    run_until_adopted(testbed, device, FUNCTIONS["parakeet"] + 1, partial(with_keywords, wavs[:4]))
    print_rate("The same with 1,000 `keywords`", "0.7", with_keywords, wavs, sizes.rounds, device, plain)
    with_speakers(wavs[:1])
    name = f"{sizes.diarized} of those with `diarize`"
    print_rate(name, "2,500", with_speakers, wavs[: sizes.diarized], sizes.rounds, device)


def print_measures(testbed: Testbed, kind: str, device: str, speech: list[Clip]) -> None:
    sizes = _REHEARSAL if device == "cpu" else _SIZES[kind]
    targets = _TARGETS[kind]
    talk = long_mp3(speech, sizes.mp3_seconds, testbed.inputs / "talk.mp3")
    lone = long_mp3(speech, sizes.lone_mp3_seconds, testbed.inputs / "lone.mp3")
    mp3s = copies([talk], sizes.mp3s, testbed.inputs / "mp3s")
    clips = copies(speech, sizes.clips, testbed.inputs / "clips")
    clip = min(clips, key=lambda each: abs(each.seconds - _CLIP_SECONDS))

    model = models.recogniser(kind, device)
    unit = {
        f"units__{_UNIT}__kind": kind,
        f"units__{_UNIT}__model": model,
        f"units__{_UNIT}__engine": "torch",
    }
    processes = "2" if device == "cpu" else "auto"
    worker = testbed.worker(device=device, job_processes=processes, residency__coload="true", **unit)
    by_client = partial(transcribe, testbed)
    backlog = partial(by_client, [*mp3s[:2], *clips[: sizes.clips // 40 + 3]])
    testbed.warm(worker, backlog)
    run_until_adopted(testbed, device, FUNCTIONS[kind], backlog)
    print(f"{model}, through one worker with {len(worker_processes(worker)) - 2} job processes:\n")
    print(f"| Measure | Result | Target | Word errors | GPU busy |\n{'|---' * 5}|")

    name = f"{len(mp3s)} MP3s of {talk.seconds:,.0f} s, audio s per s"
    plain = print_rate(name, targets.mp3s, by_client, mp3s, sizes.rounds, device)
    if kind == "whisper":
        print_rate(
            "The same with `words`", "0.8", partial(by_client, words=True), mp3s, sizes.rounds, device, plain
        )
    else:
        wav = looped_wav(speech, sizes.mp3_seconds, testbed.inputs / "talk.wav")
        print_features(testbed, copies([wav], sizes.wavs, testbed.inputs / "wavs"), sizes, device)

    measured = measure(by_client, [lone], sizes.rounds, device)
    print_row(f"One MP3 of {lone.seconds:,.0f} s, s", f"{measured.seconds:.2f}", targets.lone_mp3, measured)

    measured = measure(by_client, [clip], sizes.idle_rounds, device, _IDLE_SECONDS)
    name = f"One clip of {clip.seconds:.0f} s on an idle worker, ms"
    print_row(name, f"{1000 * measured.seconds:.0f}", targets.idle_clip, measured._replace(busy=None))

    measured = measure(partial(transcribe_folder, testbed), clips, 1, device)
    mean = statistics.fmean(each.seconds for each in clips)
    name = f"{len(clips):,} clips of {mean:.0f} s through `speechfleet batch`, a second"
    print_row(name, f"{len(clips) / measured.seconds:,.1f}", targets.clips, measured)
    print_fast_paths(testbed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=_SIZES)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--speech", type=Path)
    options = parser.parse_args()
    with open_gpu_testbed() as testbed:
        print_measures(testbed, options.kind, options.device, models.clips(options.speech))


if __name__ == "__main__":
    main()
