"""Loading and batching, for the kinds that run in transformers."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers

from speechfleet.contract.units import ModelSettings
from speechfleet.worker.models.base import LoadContext
from speechfleet.worker.models.runtime.budget import group_by_length, seconds_that_fit
from speechfleet.worker.models.runtime.grouping import run_in_groups
from speechfleet.worker.models.runtime.hub import fetch_model
from speechfleet.worker.models.runtime.torch_layers import capability

T = TypeVar("T")
Result = TypeVar("Result")

#: The seconds of audio in a batch on a CPU or Apple's GPU, which use the host's memory.
_HOST_BATCH_SECONDS = 80
_MAX_GPU_BATCH_SECONDS = 1280
#: An estimate of the GPU memory that a second of audio needs, for models of up to a few billion parameters.
_BYTES_PER_SECOND = 8 * 2**20


def begin_loading(settings: ModelSettings, context: LoadContext) -> Path:
    """Fetch the model and set the libraries up. Returns its folder."""
    folder = fetch_model(settings, context)
    context.announce(f"loading {settings.model}", None)
    torch.set_num_threads(context.threads)
    transformers.logging.disable_progress_bar()
    return folder


def half_precision(device: str, saved: torch.dtype | None = None) -> torch.dtype:
    """The dtype to run in: half precision if the GPU has it, and otherwise float32.

    A model that was `saved` in bfloat16 never runs in float16, where its activations may overflow.
    """
    if saved == torch.bfloat16:
        return saved if capability(torch.device(device)) >= 8 else torch.float32
    return torch.float16 if capability(torch.device(device)) >= 7 else torch.float32


def fast_precision(device: str, saved: torch.dtype | None = None) -> torch.dtype:
    """Like `half_precision`, but also bfloat16 on a CPU that has products in it, which are twice as fast."""
    has_bfloat16 = device == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_bfloat16 else half_precision(device, saved)


class Batching:
    """Runs windows in groups of similar length. `padding` is the fraction of a group that may be padding on a GPU."""

    def __init__(self, device: torch.device, rate: int, *, is_on: bool = True, padding: float = 0.2) -> None:
        self.rate = rate
        is_gpu = device.type == "cuda"
        #: The seconds of audio in a batch. With batching off it is 1, so that each window runs alone.
        self.seconds = _HOST_BATCH_SECONDS if is_on else 1
        if is_on and is_gpu:
            self.seconds = seconds_that_fit(str(device), _BYTES_PER_SECOND, _MAX_GPU_BATCH_SECONDS)
        self._max_samples = self.seconds * rate if is_on else 0
        self._padding = padding if is_gpu else padding / 4

    def run(
        self,
        model: Callable[[list[T]], Sequence[Result]],
        items: Sequence[Any],
        lengths: Sequence[int] | None = None,
    ) -> list[Result]:
        """Run `model` on groups of items. An item's length is its count of samples, unless `lengths` is given."""
        groups = group_by_length(lengths or list(map(len, items)), self._max_samples, self._padding)
        return run_in_groups(groups, lambda group: model([items[at] for at in group]))
