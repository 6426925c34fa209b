"""A model's weights with each matrix row rounded to int8, which is how the GPU kit carries them.

As a program, it restores all such weights under a folder: python -m gpu.weights FOLDER
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

WHOLE, ROUNDED = "model.safetensors", "rounded.safetensors"
#: Ends the name of the tensor that has each row's largest magnitude, in the matrix's own type.
_PEAKS = ".peaks"
_STEPS = 127
#: Smaller tensors would save next to nothing.
_MIN_ELEMENTS = 2**16


def round_weights(whole: Path, rounded: Path) -> None:
    tensors = {}
    for name, tensor in load_file(whole).items():
        if tensor.ndim < 2 or tensor.numel() < _MIN_ELEMENTS:
            tensors[name] = tensor
        else:
            tensors[name + _PEAKS] = peaks = tensor.abs().amax(tuple(range(1, tensor.ndim)), keepdim=True)
            tensors[name] = (tensor / peaks.float()).nan_to_num_().mul_(_STEPS).round_().to(torch.int8)
    save_file(tensors, rounded)


def restore_weights(rounded: Path, whole: Path) -> None:
    """In their first type, so that the model loads and runs as the hub's does."""
    tensors = load_file(rounded)
    for name in [each for each in tensors if each + _PEAKS in tensors]:
        peaks = tensors.pop(name + _PEAKS)
        tensors[name] = (tensors[name] * (peaks.float() / _STEPS)).to(peaks.dtype)
    save_file(tensors, whole, {"format": "pt"})


if __name__ == "__main__":
    for path in list(Path(sys.argv[1]).rglob(ROUNDED)):
        restore_weights(path, path.with_name(WHOLE))
        path.unlink()
