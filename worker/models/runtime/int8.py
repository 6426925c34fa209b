"""Finding the range of int8 weights that this CPU multiplies without overflow."""

from pathlib import Path

import numpy as np

from speechfleet.worker.models.runtime.conversions import converted
from speechfleet.worker.models.runtime.onnx_sessions import open_own_session


def weight_limit(source: Path, cache: Path) -> int:
    """The largest int8 weight that this CPU multiplies exactly: 127, or else 64.

    On x86 without the VNNI instructions, products are summed in 16 bits, which larger weights would overflow.
    """

    def write(folder: Path) -> None:
        from speechfleet.worker.models.runtime.onnx_builder import write_overflow_test

        write_overflow_test(folder / "test.onnx")

    # The test graph is cached and its result is not, since machines with other CPUs may share the cache.
    session = open_own_session(converted(source, cache, "overflow", write) / "test.onnx", 1)
    # ONNX Runtime has one kernel for a single row and another for many, so both are tested.
    products = [session.run(None, {"rows": np.full((count, 64), 255, np.uint8)})[0] for count in (1, 32)]
    return 127 if (np.concatenate(products) == 64 * 255 * 127).all() else 64
