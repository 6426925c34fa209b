"""One module or package for each kind. A kind knows nothing of Redis or Celery."""

import importlib
import pkgutil
from contextlib import suppress

from speechfleet.contract.settings import UnitSettings
from speechfleet.worker.units.base import AnyUnit, LoadContext

# By name, so that a worker imports only the engines that it uses.
_KINDS = {
    "clone": "speechfleet.worker.units.clone:CloneUnit",
    "ctc": "speechfleet.worker.units.align.unit:AlignUnit",
    "diarize": "speechfleet.worker.units.diarize.unit:DiarizeUnit",
    "function": "speechfleet.worker.units.function:FunctionUnit",
    "llm": "speechfleet.worker.units.llm.unit:LlmUnit",
    "piper": "speechfleet.worker.units.piper:PiperUnit",
    "transformers": "speechfleet.worker.units.pipeline:PipelineUnit",
    "whisper": "speechfleet.worker.units.whisper.unit:WhisperUnit",
}


def import_engine(settings: UnitSettings) -> None:
    """Bring in a built-in kind's libraries, so that they don't count toward the first unit's size."""
    # What is missing is reported by the load itself.
    with suppress(Exception):
        pkgutil.resolve_name(_KINDS[settings.kind])
        if settings.kind == "whisper":
            # Not `onnx`, which only a conversion needs, and which takes twice as long to import as a model to load.
            importlib.import_module("huggingface_hub.file_download")


def load_unit(settings: UnitSettings, context: LoadContext) -> AnyUnit:
    unit: AnyUnit = pkgutil.resolve_name(_KINDS[settings.kind])(settings, context)
    return unit
