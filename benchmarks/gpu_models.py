"""The models and the speech that the GPU benchmark runs on: real ones where this machine has them."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from corpus import RATE, Clip, read_set
from huggingface_hub import try_to_load_from_cache
from stand import HERE

from rig import media
from rig.kokoro import MODEL as KOKORO
from rig.kokoro import kokoro_voices
from rig.parakeet import REAL, tiny_parakeet
from rig.units import load, tiny_whisper
from speechfleet.worker.units.hub import model_file, model_folder

CACHE = HERE.parent / "build" / "test-cache"
SMALL, TURBO = "openai/whisper-tiny", "openai/whisper-large-v3-turbo"
#: What the random Whisper writes for each window of 30 s. People say about that many.
_TOKENS = 100
_TURBO_SHAPE = {"d_model": 1280, "encoder_layers": 32, "num_mel_bins": 128, "init_std": 0.02} | {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in (("attention_heads", 20), ("ffn_dim", 5120))
}
_PARAKEET_SHAPE = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "intermediate_size": 4096,
}
_PARAKEET_SHAPE |= {"subsampling_conv_channels": 256, "initializer_range": 0.02}


@dataclass(frozen=True)
class Model:
    folder: Path
    label: str
    is_real: bool = False


def whisper(device: str) -> Model:
    if device != "cpu" and (real := _real(TURBO)):
        return real
    size = "tiny" if device == "cpu" else "turbo"
    if not (folder := CACHE / f"random-whisper-{size}").exists():
        shape = {} if device == "cpu" else _TURBO_SHAPE
        draft = folder.with_suffix(".draft")
        model = tiny_whisper(draft, 4, shape=shape, forced_tokens=_TOKENS, dtype=torch.float16)
        transformers.WhisperFeatureExtractor(model.config.num_mel_bins).save_pretrained(draft)
        draft.rename(folder)
    return Model(folder, f"a {size}-sized Whisper with random weights, forced to {_TOKENS} tokens a window")


def parakeet(device: str) -> Model:
    if device != "cpu" and (real := _real(REAL)):
        return real
    size = "tiny" if device == "cpu" else "full"
    if not (folder := CACHE / f"random-parakeet-{size}").exists():
        shape = (
            {}
            if device == "cpu"
            else {"encoder": _PARAKEET_SHAPE, "decoder_hidden_size": 640, "tokens": 8193}
        )
        tiny_parakeet(draft := folder.with_suffix(".draft"), forced=True, **shape)
        draft.rename(folder)
    return Model(folder, f"a {size}-sized Parakeet with random weights, forced to a token every 160 ms")


def real_whisper(device: str) -> Model:
    return (device != "cpu" and _real(TURBO)) or Model(
        model_folder(SMALL, None, lambda *_: None), SMALL, True
    )


def peer_folder(model: Model) -> str:
    """In CTranslate2's format, as faster-whisper reads it."""
    from ctranslate2.converters import TransformersConverter

    if not (folder := CACHE / f"faster-whisper-{model.folder.name}").exists():
        converter = TransformersConverter(
            str(model.folder), copy_files=["tokenizer.json", "preprocessor_config.json"]
        )
        converter.convert(str(draft := folder.with_suffix(".draft")), quantization="float16", force=True)
        shutil.move(draft, folder)
    return str(folder)


def clips(speech: Path | None) -> list[Clip]:
    """With no labelled speech, two synthesised sentences."""
    if speech:
        return read_set(speech / "clips")
    return [
        Clip(
            media.save(CACHE / f"sentence{number}.wav", sound := media.sentence(text)),
            text,
            "en",
            len(sound) / RATE,
        )
        for number, text in enumerate((media.FIRST, media.SECOND))
    ]


def _real(name: str) -> Model | None:
    """Only if it is on disk, since a download would not fit in the check's time."""
    weights = try_to_load_from_cache(name, "model.safetensors")
    return Model(Path(weights).parent, name, True) if isinstance(weights, str) else None


def prepare(device: str) -> None:
    """All that takes time and needs no card."""
    peer_folder(whisper(device))
    parakeet(device)


def fetch() -> None:
    """The small real models."""
    model_folder(SMALL, None, lambda *_: None)
    load(None, "diarize")
    media.speech()
    kokoro_voices()
    for name in ("tokenizer.json", "onnx/model.onnx"):
        model_file(KOKORO, name, None, lambda *_: None)


if __name__ == "__main__":
    fetch() if sys.argv[1] == "fetch" else prepare(sys.argv[1])
