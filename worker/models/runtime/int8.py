"""How many bits of an int8 weight this processor can use."""

from pathlib import Path

import numpy as np

from speechfleet.worker.models.runtime.conversions import converted
from speechfleet.worker.models.runtime.onnx_sessions import open_own_session


def weight_limit(source: Path, cache: Path) -> int:
    """The largest weight that this processor multiplies exactly: without VNNI, x86 overflows at 16 bits."""

    def write(folder: Path) -> None:
        from speechfleet.worker.models.runtime.onnx_builder import write_overflow_test

        write_overflow_test(folder / "test.onnx")

    # Only the graph is kept, since machines with other processors may share the cache.
    session = open_own_session(converted(source, cache, "overflow", write) / "test.onnx", 1)
    # A single row takes another kernel.
    products = [session.run(None, {"rows": np.full((count, 64), 255, np.uint8)})[0] for count in (1, 32)]
    return 127 if (np.concatenate(products) == 64 * 255 * 127).all() else 64
