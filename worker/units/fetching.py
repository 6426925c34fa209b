"""Bringing a unit's files to this machine without loading it."""

import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from speechfleet.contract.config import config_path
from speechfleet.contract.errors import FleetError
from speechfleet.contract.settings import UnitSettings
from speechfleet.worker.units.base import LoadContext
from speechfleet.worker.units.hub import model_folder, onnx_file


def fetch_unit(unit: UnitSettings, context: LoadContext) -> None:
    if unit.kind == "function":
        _find_loader(unit.loader)
    elif unit.kind == "piper":
        from speechfleet.worker.units.piper import voice_files

        for voice in unit.voices:
            voice_files(unit.model, voice, unit.revision, context.announce)
    elif unit.kind == "diarize":
        from speechfleet.worker.units.diarize.embedding import embedder_weights

        onnx_file(unit.segmentation, context.announce)
        embedder_weights(unit.embedding, context)
    else:
        model_folder(unit.model, unit.revision, context.announce)


def _find_loader(loader: str) -> None:
    """Where a worker would look. Nothing of it is run."""
    package, config = loader.replace(":", ".").partition(".")[0], config_path()
    folders = [*sys.path, str(Path.cwd()), *([str(config.parent)] if config else [])]
    if not (importlib.util.find_spec(package) or PathFinder.find_spec(package, folders)):
        raise FleetError(
            "load_failed", f"The loader's module {package} is neither installed nor beside the settings."
        )
