"""The check's compiled functions. As a program, it compiles them into the tests' cache, as `speechfleet pull` would.

python -m gpu.compiled DEVICE STEP...
"""

import sys
import time
from collections.abc import Callable

from gpu import models
from harness.testbed import Testbed
from rig.kokoro import kokoro_voices
from rig.units import load

#: The kind that each step runs compiled.
STEP_KINDS = {
    "parakeet-engine": "parakeet",
    "parakeet": "parakeet",
    "live": "parakeet",
    "kokoro-engine": "kokoro",
    "speech": "kokoro",
}
#: How many functions a worker compiles for a kind's plain jobs.
FUNCTIONS = {"parakeet": 2, "kokoro": 2, "whisper": 0}
#: What a worker logs when a fast path has failed its check.
_FALLBACKS = ("runs in float32", "without CUDA graphs", "runs uncompiled", "is not used")
_MAX_ADOPTION_SECONDS = 25


def run_until_adopted(testbed: Testbed, device: str, count: int, work: Callable[[], object]) -> None:
    """Keep the worker busy until it has taken up or refused `count` builds, which it reads in the background."""
    deadline = time.monotonic() + _MAX_ADOPTION_SECONDS
    while device != "cpu" and time.monotonic() < deadline:
        if sum(map(testbed.log("w1").count, ("runs compiled", "runs uncompiled"))) >= count:
            break
        work()
    work()  # The graphs are recorded again.


def print_fast_paths(testbed: Testbed) -> None:
    log = testbed.log("w1")
    print(f"\nFunctions that ran compiled: {log.count('runs compiled')}.")
    for line in log.splitlines():
        if any(each in line for each in _FALLBACKS):
            print(f"\n**A fast path was off:** {line}")


def compile_kinds(device: str, *steps: str) -> None:
    kinds = {STEP_KINDS.get(step) for step in steps}
    if "parakeet" in kinds:
        load(models.PARAKEET, "parakeet", device, engine="torch", awaits_compiling=True)
    if "kokoro" in kinds:
        load(models.KOKORO, "kokoro", device, voices_dir=str(kokoro_voices()), awaits_compiling=True)


if __name__ == "__main__":
    compile_kinds(*sys.argv[1:])
