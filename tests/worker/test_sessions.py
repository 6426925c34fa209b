import os
import subprocess
import sys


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
