"""Opening ONNX Runtime sessions."""

from pathlib import Path

import onnxruntime

from speechfleet.contract.errors import FleetError


def open_session(path: Path, device: str, threads: int) -> onnxruntime.InferenceSession:
    """For a ready-made graph."""
    options = _options(threads)
    kind, _, index = device.partition(":")
    card = {"device_id": int(index or 0), "cudnn_conv_algo_search": "HEURISTIC"}
    provider = ("CUDAExecutionProvider", card) if kind == "cuda" else ("CPUExecutionProvider", {})
    session = onnxruntime.InferenceSession(str(path), options, [provider])
    if provider[0] not in session.get_providers():
        raise FleetError("load_failed", f"ONNX Runtime can't use {device}. Install onnxruntime-gpu.")
    return session


def open_own_session(path: Path, threads: int) -> onnxruntime.InferenceSession:
    """For a graph that was written for the CPU as it should run, so that optimising it would only slow the load."""
    options = _options(threads)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def _options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Few inputs have the same shape, so a remembered memory plan is never used again.
    options.enable_mem_pattern = False
    # Between runs, the cores have other work.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options
