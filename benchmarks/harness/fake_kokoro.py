"""A worker whose Kokoro network does no arithmetic, and which batches as on a GPU.

python -m harness.fake_kokoro AUDIO_SECONDS_A_SECOND

The network sleeps for as long as one of that speed would take. Each batch's start, end and number of sentences are
appended to the file `batches`.
"""

import runpy
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from speechfleet.contract.kinds import KokoroSettings
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.base import LoadContext
from speechfleet.worker.models.kokoro import model as unit
from speechfleet.worker.models.kokoro.frames import RATE
from speechfleet.worker.models.kokoro.network import Prompt

#: The real network's mean, with af_heart.
_TOKEN_SAMPLES = 1300
_MAX_TOKENS = 512
#: What a batch costs whatever its size. It is about what one sentence takes alone on an H200 with no CUDA graphs.
_BATCH_SECONDS = 0.05


class FakeNetwork:
    def __init__(self, speed: float) -> None:
        self._speed = speed
        self._noise = np.random.default_rng(0).uniform(-1, 1, _MAX_TOKENS * _TOKEN_SAMPLES).astype(np.float32)

    def __call__(self, prompts: Sequence[Prompt], _: int) -> list[tuple[Samples, list[int]]]:
        start = time.monotonic()
        lengths = [len(each.tokens) * _TOKEN_SAMPLES for each in prompts]
        time.sleep(_BATCH_SECONDS + sum(lengths) / RATE / self._speed)
        with Path("batches").open("a") as file:
            print(start, time.monotonic(), len(prompts), file=file)
        return [(self._noise[:length], list(range(0, length + 1, _TOKEN_SAMPLES))) for length in lengths]


class BatchingModel(unit.KokoroModel):
    def __init__(self, settings: KokoroSettings, context: LoadContext) -> None:
        super().__init__(settings, context)
        self.batch_size = unit.GPU_BATCH_UTTERANCES
        self.max_tokens = self.batch_size * _MAX_TOKENS


if __name__ == "__main__":
    network = FakeNetwork(float(sys.argv[1]))
    unit.open_network = lambda *_: network
    unit.KokoroModel = BatchingModel
    sys.argv[1:] = ["worker", "fake"]
    runpy.run_module("speechfleet.tasks", run_name="__main__")
