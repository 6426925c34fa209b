"""The models and the speech that the GPU check runs on. As a program, it downloads what the named steps need.

python -m gpu.models DEVICE STEP...
"""

import sys
from pathlib import Path

from harness.corpus import RATE, Clip, read_set
from rig import CACHE, media
from rig.kokoro import MODEL as KOKORO
from rig.kokoro import kokoro_voices
from rig.parakeet import REAL as PARAKEET
from rig.units import load
from speechfleet.worker.models.runtime.hub import model_file, model_folder

TINY = "openai/whisper-tiny"
TURBO = "openai/whisper-large-v3-turbo"
RECOGNISERS = {"parakeet": PARAKEET, "whisper": TURBO}


def recogniser(kind: str, device: str) -> str:
    """The kind's model. A rehearsal on the CPU gets whisper-tiny, since turbo is too slow there."""
    return TINY if (kind, device) == ("whisper", "cpu") else RECOGNISERS[kind]


def folder_of(model: str) -> Path:
    return model_folder(model, None, lambda *_: None)


def clips(speech: Path | None) -> list[Clip]:
    """The labelled clips, or two synthesised sentences if there is no folder of labelled speech."""
    if speech:
        return read_set(speech / "clips")
    synthesised = []
    for number, text in enumerate((media.FIRST, media.SECOND)):
        samples = media.sentence(text)
        path = media.save(CACHE / f"sentence{number}.flac", samples, codec="flac")
        synthesised.append(Clip(path, text, "en", len(samples) / RATE))
    return synthesised


def fetch_small_models() -> None:
    folder_of(TINY)
    load(None, "diarize")
    media.speech()
    kokoro_voices()
    for name in ("tokenizer.json", "onnx/model.onnx"):
        model_file(KOKORO, name, None, lambda *_: None)


def fetch(device: str, *steps: str) -> None:
    kinds = {"parakeet" if step == "live" else step.partition("-")[0] for step in steps}
    for kind in kinds & RECOGNISERS.keys():
        folder_of(recogniser(kind, device))
    if kinds - RECOGNISERS.keys() or "parakeet" in steps:  # That step needs the diarizer.
        fetch_small_models()


if __name__ == "__main__":
    fetch(*sys.argv[1:])
