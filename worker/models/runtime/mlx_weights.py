"""What the MLX engines share: their device, and weights that are converted once."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.runtime.conversions import converted
from speechfleet.worker.models.runtime.weights import SavedModel, Weights

#: Raise this when an engine's layout of its weights changes, so that cached conversions are made again.
_VERSION = 1


def mlx_device(device: str) -> Any:
    return mx.cpu if device == "cpu" else mx.gpu


def load_weights(
    model: SavedModel, cache: Path, precision: Any, read: Callable[[], Iterable[tuple[str, Weights, Any]]]
) -> dict[str, Any]:
    """Load MLX weights, converting them on first use. `read` yields each tensor's name, values and dtype."""

    def convert(folder: Path) -> None:
        tensors = {}
        for name, values, dtype in read():
            tensors[name] = mx.array(np.ascontiguousarray(values)).astype(dtype)
            mx.eval(tensors[name])
        model.close()
        mx.save_safetensors(str(folder / "weights.safetensors"), tensors)

    recipe = f"mlx{_VERSION}-{str(precision).rpartition('.')[2]}"
    weights: dict[str, Any] = mx.load(
        str(converted(model.folder, cache, recipe, convert) / "weights.safetensors")
    )
    # MLX is lazy. Evaluating now makes the unit's size measurable, and raises out-of-memory during the load.
    mx.eval(weights)
    return weights


def to_numpy(array: Any) -> Samples:
    """Copy an array to the host as float32, which waits for the device."""
    return np.array(array.astype(mx.float32))
