import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from speechfleet.worker.models.runtime.onnx_builder import Graph
from speechfleet.worker.models.runtime.onnx_sessions import SharedSession, open_own_session


def test_onnx_runtime_is_told_to_report_nothing_before_it_is_imported():
    program = (
        "import os, sys, speechfleet.worker\n"
        "print('onnxruntime' in sys.modules, os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    variables = {name: value for name, value in os.environ.items() if not name.startswith("ORT_")}
    assert subprocess.check_output([sys.executable, "-P", "-c", program], env=variables).split() == [
        b"False",
        b"1",
    ]


@pytest.mark.parametrize("threads", [1, 3])
def test_shared_session_gives_each_thread_its_own_result_or_error(tmp_path, threads):
    graph = Graph(0)
    graph.output(graph("MatMul", graph.input("x", 2), np.eye(256, dtype=np.float32)), "y")
    graph.save(tmp_path / "a.onnx")
    session = SharedSession(open_own_session(tmp_path / "a.onnx", threads))

    def run(number):
        try:
            return session.run({"x": np.full((999, 256 + (number % 5 == 4)), number, np.float32)})[0].mean()
        except Exception as error:
            return "MatMul" in str(error) and -1

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(60))) == pytest.approx(
            [-1 if each % 5 == 4 else each for each in range(60)]
        )
