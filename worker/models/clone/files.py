"""Finding a `clone` unit's files. Pocket TTS keeps its codec in a second repository."""

from pathlib import Path

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import CloneSettings
from speechfleet.worker.models.base import LoadContext
from speechfleet.worker.models.runtime.hub import fetch_model, model_folder
from speechfleet.worker.models.runtime.weights import SavedModel

PROCESSOR_FILE = "processor_config.json"
CODEC_FILE = "audio_tokenizer_config.json"


def fetch_models(settings: CloneSettings, context: LoadContext) -> None:
    codec_folder(fetch_model(settings, context), settings, context)


def codec_folder(folder: Path, settings: CloneSettings, context: LoadContext) -> Path:
    """The folder of the codec that the unit's settings name, or else of the one that the model's config names."""
    model = SavedModel(folder)
    described = model.json(CODEC_FILE) or model.json(PROCESSOR_FILE).get("audio_tokenizer") or {}
    codec = settings.codec or described.get("audio_tokenizer_name_or_path")
    if not codec:
        raise FleetError("load_failed", f"{settings.model} names no codec. Set the unit's `codec`.")
    return model_folder(codec, settings.codec_revision, context.announce, has_tokenizer=False)
