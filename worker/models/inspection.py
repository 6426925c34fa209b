"""Fetching a kind's files, and reading all but the weights, so that `doctor` finds a model that wouldn't load."""

from pathlib import Path
from typing import Any

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import PiiSettings
from speechfleet.contract.units import ModelSettings
from speechfleet.worker.models.base import LoadContext
from speechfleet.worker.models.runtime.hub import fetch_model
from speechfleet.worker.models.runtime.weights import SavedModel

_EXTRACTOR_FILES = ("preprocessor_config.json", "processor_config.json")


def whisper(settings: ModelSettings, context: LoadContext) -> None:
    from speechfleet.worker.models.whisper.checkpoint import Checkpoint
    from speechfleet.worker.models.whisper.vocabulary import Vocabulary

    Vocabulary(Checkpoint(fetch_model(settings, context)))


def parakeet(settings: ModelSettings, context: LoadContext) -> None:
    from speechfleet.worker.models.parakeet.checkpoint import Checkpoint
    from speechfleet.worker.models.parakeet.vocabulary import Vocabulary

    Vocabulary(Checkpoint(fetch_model(settings, context)))


def speech_model(settings: ModelSettings, context: LoadContext) -> None:
    """Inspect a recogniser or an aligner that runs in transformers."""
    folder = fetch_model(settings, context)
    _read_config_and_tokenizer(folder)
    if not any(map(SavedModel(folder).json, _EXTRACTOR_FILES)):
        raise FleetError(
            "load_failed",
            f"{settings.model} has no {_EXTRACTOR_FILES[0]}. If it is a speech model, copy that from its base model.",
        )


def chat_model(settings: ModelSettings, context: LoadContext) -> None:
    config = _read_config_and_tokenizer(fetch_model(settings, context))
    import transformers

    writers = (
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        if config.is_encoder_decoder
        else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    if type(config) not in writers:
        raise FleetError(
            "load_failed", f"{settings.model} is a {config.model_type} model, which doesn't continue text."
        )


def token_classifier(settings: PiiSettings, context: LoadContext) -> None:
    from speechfleet.worker.models.pii.labels import read_labels

    read_labels(settings, _read_config_and_tokenizer(fetch_model(settings, context)))


def _read_config_and_tokenizer(folder: Path) -> Any:
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return config
