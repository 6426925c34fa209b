"""ONNX Runtime sessions for the kinds that run a ready-made graph."""

from pathlib import Path

import onnxruntime

from speechfleet.contract.errors import FleetError


def open_session(path: Path, device: str, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Few inputs have the same shape, and between them the cores have other work.
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.force_spinning_stop", "1")
    kind, _, index = device.partition(":")
    card = {"device_id": int(index or 0), "cudnn_conv_algo_search": "HEURISTIC"}
    provider = ("CUDAExecutionProvider", card) if kind == "cuda" else ("CPUExecutionProvider", {})
    session = onnxruntime.InferenceSession(str(path), options, [provider])
    if provider[0] not in session.get_providers():
        raise FleetError("load_failed", f"ONNX Runtime can't use {device}. Install onnxruntime-gpu.")
    return session
