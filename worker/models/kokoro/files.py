"""Finding Kokoro's files, and reading a voice's style vectors."""

from pathlib import Path

import numpy as np

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import KokoroSettings
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.base import Announce, LoadContext
from speechfleet.worker.models.runtime.hub import model_file

_STYLE_SIZE = 256


def fetch_files(settings: KokoroSettings, context: LoadContext) -> None:
    model_files(settings, context.announce)
    for name in settings.built_in_voices:
        voice_file(settings, name, context.announce)


def model_files(settings: KokoroSettings, announce: Announce) -> list[Path]:
    """The paths of Kokoro's vocabulary and weights, which are downloaded if needed."""
    return [
        model_file(settings.model, name, settings.revision, announce)
        for name in ("tokenizer.json", "onnx/model.onnx")
    ]


def voice_file(settings: KokoroSettings, name: str, announce: Announce) -> Path:
    if settings.voices_dir:
        path = settings.voices_dir / f"{name}.bin"
        if not path.is_file():
            raise FleetError(
                "load_failed", f"The voices_dir {settings.voices_dir} has no {name}.bin on this worker."
            )
        return path
    try:
        return model_file(settings.model, f"voices/{name}.bin", settings.revision, announce)
    except FleetError as error:
        raise FleetError(
            error.code, f"{error.message} Or set the unit's voices_dir to a folder of voices."
        ) from error


def read_styles(path: Path) -> Samples:
    """A voice's style vectors. Kokoro has one for each length of sentence, in phonemes."""
    size = path.stat().st_size
    if not size or size % (4 * _STYLE_SIZE):
        raise FleetError(
            "load_failed", f"{path} is not a Kokoro voice, which has rows of {_STYLE_SIZE} float32 values."
        )
    return np.fromfile(path, "<f4").reshape(-1, _STYLE_SIZE)
