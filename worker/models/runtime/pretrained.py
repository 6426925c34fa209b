"""Loading and batching, for the kinds that run in transformers."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers

from speechfleet.contract.units import ModelSettings
from speechfleet.worker.models.base import LoadContext
from speechfleet.worker.models.runtime.budget import like_lengths, seconds_that_fit
from speechfleet.worker.models.runtime.grouping import run_in_groups
from speechfleet.worker.models.runtime.hub import fetch_model
from speechfleet.worker.models.runtime.torch_layers import capability

T = TypeVar("T")
Result = TypeVar("Result")

#: The audio in a batch: where the device's memory is the host's, and at most on a GPU.
_HOST_SECONDS, _MAX_SECONDS = 80, 1280
#: A guess that holds for models of up to a few billion weights. The batcher halves a batch that is too large.
_BYTES_A_SECOND = 8 * 2**20


def begin_loading(settings: ModelSettings, context: LoadContext) -> Path:
    """Fetch the model and set the libraries up. Returns its folder."""
    folder = fetch_model(settings, context)
    context.announce(f"loading {settings.model}", None)
    torch.set_num_threads(context.threads)
    transformers.logging.disable_progress_bar()
    return folder


def half_precision(device: str, saved: torch.dtype | None = None) -> torch.dtype:
    """What a model runs in. One that was saved in bfloat16 may overflow float16."""
    if saved == torch.bfloat16:
        return saved if capability(torch.device(device)) >= 8 else torch.float32
    return torch.float16 if capability(torch.device(device)) >= 7 else torch.float32


class Batching:
    """Groups windows of like length. `padding` is the share of a group that may be padding on a GPU."""

    def __init__(self, device: torch.device, rate: int, *, is_on: bool = True, padding: float = 0.2) -> None:
        self.rate, is_gpu = rate, device.type == "cuda"
        #: The audio in a batch. Where that is a second, each window goes alone.
        self.seconds = _HOST_SECONDS if is_on else 1
        if is_on and is_gpu:
            self.seconds = seconds_that_fit(str(device), _BYTES_A_SECOND, _MAX_SECONDS)
        self._most, self._padding = is_on * self.seconds * rate, padding if is_gpu else padding / 4

    def run(
        self,
        model: Callable[[list[T]], Sequence[Result]],
        items: Sequence[Any],
        lengths: Sequence[int] | None = None,
    ) -> list[Result]:
        """The items are sounds, unless their `lengths` are given."""
        groups = like_lengths(lengths or list(map(len, items)), self._most, self._padding)
        return run_in_groups(groups, lambda group: model([items[at] for at in group]))
