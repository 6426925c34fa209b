"""Finding a Piper voice's files, and reading its config."""

import json
from pathlib import Path

from piper import PiperConfig

from speechfleet.contract.errors import FleetError
from speechfleet.worker.models.base import Announce
from speechfleet.worker.models.runtime.hub import model_file


def voice_files(model: str, name: str, revision: str | None, announce: Announce) -> list[Path]:
    """The paths of a voice's config and weights, which are downloaded if needed."""
    locale, *rest = name.split("-")
    nested = "/".join([locale.partition("_")[0], locale, *rest, name])
    # Piper's repository nests voices by language, locale, name and quality. A local folder may hold them directly.
    stem = name if Path(model, f"{name}.onnx").is_file() else nested
    return [model_file(model, f"{stem}{suffix}", revision, announce) for suffix in (".onnx.json", ".onnx")]


def read_config(path: Path) -> tuple[PiperConfig, str]:
    """A voice's config and its language code."""
    try:
        fields = json.loads(path.read_bytes())
        config = PiperConfig.from_dict(fields)
    except (ValueError, LookupError) as error:
        raise FleetError("load_failed", f"{path} is not a Piper voice's config: {error!r}") from error
    # Prefer the stated language to espeak-ng's voice, since some American voices were trained on British phonemes.
    return config, fields.get("language", {}).get("code") or config.espeak_voice
