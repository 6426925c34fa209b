"""The tests' support code: real processes, generated recordings, and tiny models."""

import re
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
#: The package's folders.
FOLDERS = ("cli", "client", "contract", "gateway", "host", "scheduler", "store", "tasks", "worker")
#: Redis and converted models, kept between runs.
CACHE = ROOT / "build" / "test-cache"


def until(condition, seconds=30):
    """Poll the condition until it is true, and return its value."""
    start = time.monotonic()
    deadline = start + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.03 if time.monotonic() < start + 1 else 0.1)
    return value


def words(text):
    return re.findall(r"[\w']+", text.lower())
