"""What comes before loading a model, for the kinds that run in transformers."""

from pathlib import Path

import torch
import transformers

from speechfleet.contract.units import ModelSettings
from speechfleet.worker.units.base import LoadContext
from speechfleet.worker.units.hub import fetch_model


def begin_loading(settings: ModelSettings, context: LoadContext) -> Path:
    """Fetch the model and set the libraries up. Gives its folder."""
    folder = fetch_model(settings, context)
    context.announce(f"loading {settings.model}", None)
    torch.set_num_threads(context.threads)
    transformers.logging.disable_progress_bar()
    return folder
