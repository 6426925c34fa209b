"""What the tests stand on: real processes, generated recordings, and tiny models."""

import re
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
#: Redis and converted models, kept between runs.
CACHE = ROOT / "build" / "test-cache"


def until(condition, seconds=30):
    """The condition's first true value."""
    deadline = (start := time.monotonic()) + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.03 if time.monotonic() < start + 1 else 0.1)
    return value


def words(text):
    return re.findall(r"[\w']+", text.lower())
