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
    """Open a CPU graph that this project wrote. Such graphs are optimised by hand, so ONNX Runtime's optimiser is off.

    It stays on for a graph with convolutions, whose fast kernels need a layout that depends on the CPU. With `spins`,
    idle threads busy-wait: they start the next operator sooner, but take cores from other work.
    """
    options = _options(threads)
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spins)))
    if not has_convolutions:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


class SharedSession:
    """Lets several threads run one session, while keeping no more cores busy than the session has threads.

    One call at a time runs on its caller's thread, helped by any free threads of the session's pool. Concurrent calls
    each run on one of the pool's threads. Plain concurrent calls would oversubscribe the cores and be a fifth slower,
    and a second session for lone calls would hold the weights twice.
    """

    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        self._session = session
        self._caller_lock = threading.Lock()
        self._has_pool = session.get_session_options().intra_op_num_threads > 1

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        if self._caller_lock.acquire(blocking=not self._has_pool):
            try:
                return list(self._session.run(None, inputs))
            finally:
                self._caller_lock.release()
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
    # Inputs seldom have the same shape twice, so a cached memory plan would never be reused.
    options.enable_mem_pattern = False
    # Threads stop spinning when a call ends, since the cores have other work between calls.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options
