"""A program that runs a tiny network with one engine on one device, and prints what to install if that fails."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout

from speechfleet.host.gpus import Gpu, gpu_of
from speechfleet.worker.device.placement.obstacles import NO_ROOM

_CUDA_12_TORCH = "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"
_CUDA_13_OLDEST_CAPABILITY = 75


def run_trial(engine: str, device: str) -> tuple[int, str]:
    """Returns the program's exit status, and the message that it prints."""
    title, run, advise = _ENGINES[engine]
    try:
        run(device)
    except ModuleNotFoundError as error:
        return 1, f"{error.name} is not installed. Install speechfleet with `[worker]`."
    except Exception as error:
        if "out of memory" in str(error):
            return NO_ROOM, ""
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        gpu = gpu_of(device)
        if gpu is None:
            return 1, f"{title} can't use {device}: {reason}."
        return 1, f"{title} can't use the {gpu.name}: {reason}. {advise(gpu)}"
    return 0, ""


def _run_torch(device: str) -> None:
    import torch
    from torch.nn import functional

    x = torch.ones(1, 8, 8, device=device)
    x = functional.conv1d(x @ x, x.reshape(8, 8, 1))[None]
    if not abs(functional.scaled_dot_product_attention(x, x, x).mean().item() - 64) < 1:
        raise RuntimeError("its arithmetic is wrong")


def _advise_torch(gpu: Gpu) -> str:
    built_for = getattr(sys.modules.get("torch.version"), "cuda", None)
    if not built_for:
        return "Install a build for CUDA: pip install --force-reinstall torch"
    major = int(built_for.partition(".")[0])
    if major >= 13 and gpu.capability < _CUDA_13_OLDEST_CAPABILITY:
        return f"CUDA {major} has dropped this GPU. Install a build for CUDA 12: {_CUDA_12_TORCH}"
    if gpu.driver // 1000 < major:
        return f"It needs driver R580 or newer. Or install a build for CUDA 12: {_CUDA_12_TORCH}"
    return "Check nvidia-smi, and that this build of torch supports the GPU."


def _run_onnxruntime(device: str) -> None:
    import onnxruntime

    if device != "cpu" and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise RuntimeError("this build has no provider for CUDA")
    import numpy as np
    import onnx.parser

    from speechfleet.worker.models.runtime.onnx_sessions import open_session

    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> trial (float[1,1,8] x) => (float[1,1,1] y) { y = Conv(x, x) }'
    )
    session = open_session(model.SerializeToString(), device, 1)
    session.disable_fallback()
    session.run(None, {"x": np.ones((1, 1, 8), np.float32)})


def _advise_onnxruntime(gpu: Gpu) -> str:
    return "Install onnxruntime-gpu in place of onnxruntime, with the CUDA and cuDNN that it names."


def _run_mlx(device: str) -> None:
    import mlx.core as mx

    with mx.stream(mx.cpu if device == "cpu" else mx.gpu):
        x = mx.ones((1, 1, 8, 64), mx.float16)
        if mx.fast.scaled_dot_product_attention(x, x, x, scale=1).mean().item() != 1:
            raise RuntimeError("its arithmetic is wrong")


_ENGINES: dict[str, tuple[str, Callable[[str], None], Callable[[Gpu], str]]] = {
    "mlx": ("MLX", _run_mlx, lambda _: "It runs on Apple silicon, or on the CPU."),
    "torch": ("torch", _run_torch, _advise_torch),
    "onnxruntime": ("ONNX Runtime", _run_onnxruntime, _advise_onnxruntime),
}

if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        status, obstacle = run_trial(*sys.argv[1:])
    print(obstacle)
    sys.exit(status)
