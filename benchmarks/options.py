"""Jobs with `translate`, `split_channels`, `redact` and `align`, and each output format, short and long, on the CPU.

make bench-options SPEECH=/path/to/speech [ARGS="--rounds 1 --only align formats"]
"""

import statistics
import tempfile
import time
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio

from harness.corpus import RATE, Clip, joined, read_samples, read_set
from harness.report import describe_cpu, options_parser, print_table
from harness.testbed import open_testbed
from peers.whisper import convert_for_peer
from rig import CACHE, media
from speechfleet.client import Fleet, render
from speechfleet.contract.speech import SpeechFormat
from speechfleet.host.cpus import usable_cores

_MEASURES = ("transcribe", "align", "formats", "speech")
_WHISPER, _ALIGNER = "openai/whisper-base", "facebook/wav2vec2-base-960h"
#: The long input is this many utterances of a chapter, which is two and a half minutes.
_LONG_UTTERANCES = 12
_TEXT_FORMATS = ("text", "json", "srt", "vtt", "tsv")
_HEADER = ("Job", "Input", "Seconds", "Beside", "Its seconds", "Times as fast")

Work = Callable[[], object]

#: The kinds of redaction that need no `pii` unit, whose cost personal_data.py measures.
_RULES_KINDS = ["card", "phone", "email", "iban", "ssn", "digits"]


def median_seconds(works: Sequence[Work], rounds: int) -> list[float]:
    """Each work's median time. They take turns, so that a slow spell of the machine hits all alike."""
    times = np.zeros((rounds, len(works)))
    for row in times:
        for at, work in enumerate(works):
            start = time.perf_counter()
            work()
            row[at] = time.perf_counter() - start
    return [statistics.median(column) for column in times.T]


def compare(name: str, clip: Clip, ours: Work, others: Mapping[str, Work], rounds: int) -> list[str]:
    """A row that has the fastest of the `others`."""
    own, *times = median_seconds([ours, *others.values()], rounds)
    best, other = min(zip(times, others, strict=True))
    return [name, f"{clip.seconds:.0f} s", f"{own:.2f}", other, f"{best:.2f}", f"{best / own:.2f}"]


def call_of(clip: Clip, other: Clip, path: Path) -> Path:
    """A stereo call, in which one speaker has the first half and the other the second."""
    left, right = (np.resize(read_samples(each.path), round(clip.seconds * RATE)) for each in (clip, other))
    left[len(left) // 2 :] = right[: len(right) // 2] = 0
    return media.save(path, left, right)


def transcribe_rows(
    fleet: Fleet, clips: Sequence[Clip], other: Clip, folder: Path, rounds: int
) -> list[list[str]]:
    converted = convert_for_peer(_WHISPER, folder / "peer")
    model = WhisperModel(converted, "cpu", compute_type="int8", cpu_threads=usable_cores())
    ways = {
        "faster-whisper": model.transcribe,
        "faster-whisper, batched": BatchedInferencePipeline(model).transcribe,
    }

    def ours(path: Path, **fields: object) -> Work:
        return lambda: fleet.transcribe(path, unit="asr-fast", language="en", **fields).result()

    def theirs(read: Callable[[], Sequence[object]], **options: object) -> dict[str, Work]:
        def run(way: Callable) -> object:
            return [list(way(each, "en", beam_size=1, temperature=0, **options)[0]) for each in read()]

        return {name: partial(run, way) for name, way in ways.items()}

    ours(other.path)()
    rows = []
    for clip in clips:
        whole = partial(list, [str(clip.path)])
        call = call_of(clip, other, folder / "call.wav")
        by_channel = partial(decode_audio, str(call), split_stereo=True)
        jobs = {
            "`translate`": (ours(clip.path, translate=True), theirs(whole, task="translate")),
            "`words`": (ours(clip.path, words=True), theirs(whole, word_timestamps=True)),
            "`split_channels`": (ours(call, split_channels=True), theirs(by_channel, vad_filter=True)),
            "`redact`": (
                ours(clip.path, redact=_RULES_KINDS),
                {"a plain job": ours(clip.path)},
            ),
        }
        rows += [compare(name, clip, *works, rounds) for name, works in jobs.items()]
    return rows


def align_rows(fleet: Fleet, clips: Sequence[Clip], rounds: int) -> list[list[str]]:
    """The peer is only the aligner's network, in float32 as aligners on transformers run it, on ready windows."""
    network = transformers.AutoModelForCTC.from_pretrained(_ALIGNER)

    def emissions(clip: Clip) -> object:
        with torch.inference_mode():
            return [network(each[None]) for each in torch.tensor(read_samples(clip.path)).split(20 * RATE)]

    def ours(clip: Clip) -> object:
        return fleet.align(clip.path, clip.text).result()

    ours(clips[0])
    others = "transformers' network alone"
    return [
        compare("`align`", clip, partial(ours, clip), {others: partial(emissions, clip)}, rounds)
        for clip in clips
    ]


def print_formats(fleet: Fleet, clips: Sequence[Clip], rounds: int) -> None:
    rows = []
    for clip in clips:
        result = fleet.transcribe(clip.path, unit="asr-fast", words=True).result()
        times = median_seconds([partial(render, result, each) for each in _TEXT_FORMATS], rounds)
        rows.append([f"{clip.seconds:.0f} s", *(f"{1000 * each:.2f}" for each in times)])
    print_table(("Rendering a transcript, ms", *_TEXT_FORMATS), rows)


def print_speech_formats(fleet: Fleet, texts: Sequence[str], folder: Path, rounds: int) -> None:
    def speak(text: str, format: str) -> None:
        fleet.speak(text, format=format).save(folder / "speech")

    formats = typing.get_args(SpeechFormat)
    speak(texts[0], "wav")
    rows = []
    for text in texts:
        times = median_seconds([partial(speak, text, each) for each in formats], rounds)
        rows.append([f"{len(text):,} characters", *(f"{each:.2f}" for each in times)])
    print_table(("Piper, from a text to a file, s", *formats), rows)


def main() -> None:
    options = options_parser(__doc__, _MEASURES).parse_args()
    print(f"{describe_cpu()}\n")
    utterances = read_set(options.speech / "chapters")
    short = min(read_set(options.speech / "clips"), key=lambda clip: abs(clip.seconds - 7))
    with tempfile.TemporaryDirectory() as scratch, open_testbed(units=()) as testbed:
        folder, fleet = Path(scratch), testbed.fleet
        clips = short, joined(utterances[-_LONG_UTTERANCES:], folder / "long.wav")
        other = joined(utterances[:_LONG_UTTERANCES], folder / "other.wav")
        testbed.worker(
            device="cpu", data_dir=str(CACHE), residency__coload="true", residency__idle_seconds="0"
        )
        rows = (
            transcribe_rows(fleet, clips, other, folder, options.rounds)
            if "transcribe" in options.only
            else []
        )
        rows += align_rows(fleet, clips, options.rounds) if "align" in options.only else []
        print_table(_HEADER, sorted(rows, key=lambda row: row[0]))
        if "formats" in options.only:
            print_formats(fleet, clips, options.rounds)
        if "speech" in options.only:
            texts = [". ".join(each.text.capitalize() for each in utterances[:count]) for count in (1, 8)]
            print_speech_formats(fleet, [texts[0][:60], texts[1]], folder, options.rounds)


if __name__ == "__main__":
    main()
