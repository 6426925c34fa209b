"""A model's weights with each matrix row rounded to int8, which is how the GPU kit carries them.

As a program, it restores all such weights under a folder: python -m gpu.weights FOLDER
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

ORIGINAL, ROUNDED = "model.safetensors", "rounded.safetensors"
#: The suffix of the tensor that has the largest magnitude of each of a matrix's rows, in the matrix's own dtype.
_PEAKS = ".peaks"
_INT8_MAX = 127
#: Smaller tensors are left as they are, since rounding them would save next to nothing.
_MIN_ELEMENTS = 2**16


def round_weights(original: Path, rounded: Path) -> None:
    tensors = {}
    for name, tensor in load_file(original).items():
        if tensor.ndim < 2 or tensor.numel() < _MIN_ELEMENTS:
            tensors[name] = tensor
        else:
            peaks = tensor.abs().amax(tuple(range(1, tensor.ndim)), keepdim=True)
            tensors[name + _PEAKS] = peaks
            tensors[name] = (tensor / peaks.float()).nan_to_num_().mul_(_INT8_MAX).round_().to(torch.int8)
    save_file(tensors, rounded)


def restore_weights(rounded: Path, original: Path) -> None:
    """Restore each matrix to its original dtype, so that the model loads and runs as the hub's does."""
    tensors = load_file(rounded)
    for name in [each for each in tensors if each + _PEAKS in tensors]:
        peaks = tensors.pop(name + _PEAKS)
        tensors[name] = (tensors[name] * (peaks.float() / _INT8_MAX)).to(peaks.dtype)
    save_file(tensors, original, {"format": "pt"})


if __name__ == "__main__":
    for path in list(Path(sys.argv[1]).rglob(ROUNDED)):
        restore_weights(path, path.with_name(ORIGINAL))
        path.unlink()
