"""One device: its resident units, its jobs and the Celery boot steps."""

import os

# ONNX Runtime reports its use to its makers unless it finds this when it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
