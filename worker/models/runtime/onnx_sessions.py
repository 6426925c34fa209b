"""Opening ONNX Runtime sessions."""

import threading
from collections.abc import Mapping
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import onnxruntime
from numpy.typing import NDArray

from speechfleet.contract.errors import FleetError


def open_session(graph: Path | bytes, device: str, threads: int) -> onnxruntime.InferenceSession:
    """Open a third party's graph, with ONNX Runtime's optimisations."""
    options = _options(threads)
    kind, _, index = device.partition(":")
    gpu = {"device_id": int(index or 0), "cudnn_conv_algo_search": "HEURISTIC"}
    provider = ("CUDAExecutionProvider", gpu) if kind == "cuda" else ("CPUExecutionProvider", {})
    session = onnxruntime.InferenceSession(graph, options, [provider])
    if provider[0] not in session.get_providers():
        raise FleetError("load_failed", f"ONNX Runtime can't use {device}. Install onnxruntime-gpu.")
    return session


def open_own_session(
    path: Path, threads: int, *, has_convolutions: bool = False, spins: bool = True
) -> onnxruntime.InferenceSession:
    """For a graph that was written for the CPU as it should run, so that optimising it would only slow the load.

    Convolutions are the exception: their fast kernels need a layout that depends on the processor. A thread that
    `spins` is ready sooner for the next operator, and takes a core from whatever else runs.
    """
    options = _options(threads)
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spins)))
    if not has_convolutions:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


class SharedSession:
    """Runs one session from as many threads as its pool has, with no more than that many busy.

    One run at a time is made on its caller's thread, and gets help from any of the pool's that are free. The others
    each take one of the pool's threads for themselves. Plain calls would add the callers to the pool's, and be a fifth
    slower; a second session for lone runs would hold the weights twice.
    """

    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        self._session, self._leading = session, threading.Lock()
        self._has_pool = session.get_session_options().intra_op_num_threads > 1

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        if self._leading.acquire(blocking=not self._has_pool):
            try:
                return list(self._session.run(None, inputs))
            finally:
                self._leading.release()
        ended: SimpleQueue[tuple[list[NDArray[Any]], str]] = SimpleQueue()
        self._session.run_async(None, inputs, lambda outputs, _, error: ended.put((outputs, error)), None)
        outputs, error = ended.get()
        if error:
            raise RuntimeError(error)
        return outputs


def _options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Few inputs have the same shape, so a remembered memory plan is never used again.
    options.enable_mem_pattern = False
    # Between runs, the cores have other work.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options
