"""Copies between the host and the device. On CUDA they are queued, so that the host can go on launching kernels."""

import numpy as np
import torch
from torch import Tensor


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    # CUDA stages pageable memory before the call returns, so the array may be freed at once. MPS doesn't.
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def start_copy_to_host(x: Tensor) -> Tensor:
    """A copy of `x` on the host, which may be read only after `finish_copies`."""
    return x.to("cpu", non_blocking=x.is_cuda, copy=True)


def finish_copies(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
