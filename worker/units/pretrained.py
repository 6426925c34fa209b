"""What comes before loading a model, for the kinds that run in transformers."""

from pathlib import Path

import torch
import transformers

from speechfleet.contract.settings import UnitSettings
from speechfleet.worker.units.base import LoadContext
from speechfleet.worker.units.hub import model_folder


def begin_loading(settings: UnitSettings, context: LoadContext) -> Path:
    """Fetch the model and set the libraries up. Gives its folder."""
    folder = model_folder(settings.model, settings.revision, context.announce)
    context.announce(f"loading {settings.model}", None)
    torch.set_num_threads(context.threads)
    transformers.logging.disable_progress_bar()
    return folder
