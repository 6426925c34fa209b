"""A worker whose Parakeet only sleeps: python -m stand_in SECONDS_A_BATCH AUDIO_SECONDS_A_BATCH

It notes each batch's start and end in the file `batches`.
"""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

from speechfleet.tasks import app
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.units.parakeet import unit
from speechfleet.worker.units.parakeet.engine import Token


class SleepingEngine:
    batch_seconds = int(sys.argv[2])

    def encode(self, windows: Sequence[Samples]) -> list[Samples]:
        if sum(map(len, windows)) > 16_000:  # Not the load's trial
            start = time.monotonic()
            time.sleep(float(sys.argv[1]))
            with Path("batches").open("a") as file:
                print(start, time.monotonic(), file=file)
        return list(windows)

    def search(self, windows: Sequence[Samples]) -> list[list[Token]]:
        return [[] for _ in windows]


unit._open_engine = lambda *_: SleepingEngine()
app.start(["worker", "--hostname", "stand-in", "--without-mingle"])
