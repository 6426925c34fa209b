"""The labelled speech that the benchmarks run on, and how it is scored."""

import csv
import wave
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np

from speechfleet.client.evaluation import scoring

RATE = 16_000


@dataclass(frozen=True)
class Clip:
    path: Path
    text: str
    language: str
    seconds: float


#: Takes clips and their language, or None to detect it, and returns each clip's transcript.
Transcriber = Callable[[list[Clip], str | None], list[str]]


def read_set(folder: Path) -> list[Clip]:
    with (folder / "refs.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    clips = []
    for row in sorted(rows, key=lambda row: row["file"]):
        path = folder / row["file"]
        clips.append(Clip(path, row["text"], row.get("language", "en"), len(read_samples(path)) / RATE))
    return clips


def read_samples(path: Path) -> np.ndarray:
    """A recording as 16 kHz mono float32, with the precision of 16-bit PCM."""
    resampler = av.AudioResampler("s16", "mono", RATE)
    blocks = []
    with av.open(path) as file:
        for frame in (*file.decode(audio=0), None):  # None flushes the resampler.
            blocks += [each.to_ndarray()[0] for each in resampler.resample(frame)]
    return np.concatenate(blocks).astype(np.float32) / 32_768


def joined(clips: list[Clip], path: Path) -> Clip:
    """Write the clips one after another as one WAV file."""
    samples = np.concatenate([read_samples(clip.path) for clip in clips])
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((samples * 32_767).astype("<i2").tobytes())
    return Clip(path, " ".join(clip.text for clip in clips), "en", len(samples) / RATE)


def pcm_of(clip: Clip) -> bytes:
    """The 16-bit PCM of a WAV file that `joined` or `repeated` wrote."""
    with wave.open(str(clip.path)) as file:
        return file.readframes(file.getnframes())


def repeated(pcm: bytes, seconds: int, path: Path) -> Clip:
    """Write a WAV file that loops the 16-bit PCM for `seconds`. The clip has no reference text."""
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        for start in range(0, 2 * RATE * seconds, len(pcm)):
            file.writeframes(pcm[: 2 * RATE * seconds - start])
    return Clip(path, "", "en", seconds)


def error_rate(clips: list[Clip], transcripts: list[str]) -> float:
    """The word error rate in per cent, as `speechfleet evaluate` gives it."""
    pairs = zip(clips, transcripts, strict=True)
    return scoring.error_rate(scoring.score(clip.text, text, clip.language) for clip, text in pairs)
