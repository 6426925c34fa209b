"""How Kokoro sounds in each precision: its distance from float32, and its word errors when Parakeet transcribes it.

make bench-kokoro-precision [ARGS="--device cuda:0"]
"""

import argparse
import statistics
import tempfile
from contextlib import nullcontext
from itertools import cycle
from pathlib import Path

import numpy as np

from harness.corpus import Clip, error_rate
from harness.report import print_table
from harness.synthesis import SENTENCES
from rig import media
from rig.half import quick_float16
from rig.kokoro import MODEL, kokoro_voices
from rig.parakeet import REAL as PARAKEET
from rig.units import load, prepare, speech_work, transcribe
from speechfleet.contract.kinds import KOKORO_VOICES
from speechfleet.contract.requests import SpeakRequest
from speechfleet.worker.models.base import AnyModel
from speechfleet.worker.models.kokoro.frames import RATE
from speechfleet.worker.models.kokoro.precision import spectral_distance

_PRECISIONS = ("float32", "float16", "bfloat16")
#: Each English voice, with a sentence for it.
_LINES = list(zip((name for name in KOKORO_VOICES if name[0] in "ab"), cycle(SENTENCES)))


def synthesise(precision: str, device: str) -> list[np.ndarray]:
    with quick_float16() if device == "cpu" else nullcontext():
        unit = load(MODEL, "kokoro", device, voices_dir=str(kokoro_voices()), precision=precision)
        if str(unit.network.precision) != f"torch.{precision}":
            raise RuntimeError(f"the unit fell back from {precision}")
        works = [speech_work(SpeakRequest(text=text), voice) for voice, text in _LINES]
        inputs = [piece.input for work in works for _, piece in prepare(unit, work)]
        return [audio.samples for (audio,) in unit.run(inputs)]


def word_errors(parakeet: AnyModel, audio: list[np.ndarray], folder: Path) -> float:
    clips = []
    for (voice, text), samples in zip(_LINES, audio, strict=True):
        levelled = media.resample(0.9 * samples / np.abs(samples).max(), RATE, media.RATE)
        clips.append(Clip(media.save(folder / f"{voice}.wav", levelled), text, "en", len(samples) / RATE))
    return error_rate(clips, [transcribe(parakeet, clip.path).text for clip in clips])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    audio = {precision: synthesise(precision, device) for precision in _PRECISIONS}
    parakeet = load(PARAKEET, "parakeet", device)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for precision, clips in audio.items():
            distances = list(map(spectral_distance, clips, audio["float32"]))
            errors = word_errors(parakeet, clips, Path(folder))
            rows.append(
                [precision, f"{statistics.median(distances):.4f}", f"{max(distances):.4f}", f"{errors:.2f}%"]
            )
    print(f"{len(_LINES)} voices, {sum(len(text.split()) for _, text in _LINES)} words:\n")
    print_table(("Precision", "Median spectral distance", "Largest", "Word errors"), rows)


if __name__ == "__main__":
    main()
