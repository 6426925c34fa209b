"""A worker, which serves one device: its processes, its jobs and its resident units."""

import os

# ONNX Runtime sends telemetry unless this variable is set before its first import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
