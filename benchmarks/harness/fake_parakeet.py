"""A worker whose Parakeet engine does no arithmetic, and only sleeps for each batch.

python -m harness.fake_parakeet SLEEP_SECONDS AUDIO_SECONDS_A_BATCH

The unit's model must be a `rig.parakeet.tiny_parakeet`. With a sleep above 0, each batch's start and end are appended
to the file `batches`.
"""

import runpy
import sys
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np

from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.models.parakeet import model as unit
from speechfleet.worker.models.parakeet.checkpoint import Checkpoint
from speechfleet.worker.models.parakeet.engine import EmittedToken, Tokens, pack_tokens

#: A token for every three frames of 80 ms is about four a second, as in speech.
_TOKEN_FRAMES = 3
_SENTENCE = "▁t h ▁o ▁w e ▁i ▁f n ▁a ▁s o ▁w ▁g o ▁t ▁m k ▁b y ▁n ."
_MAX_WINDOW_SECONDS = 600


class FakeEngine:
    def __init__(self, checkpoint: Checkpoint, seconds: float, batch_seconds: int) -> None:
        self._sleep_seconds = seconds
        self.batch_seconds = batch_seconds
        self._token_samples = round(_TOKEN_FRAMES * checkpoint.frame_seconds * RATE)
        sentence = list(map(checkpoint.tokenizer().token_to_id, _SENTENCE.split()))
        ids = np.resize(sentence, _MAX_WINDOW_SECONDS * RATE // self._token_samples)
        self._tokens = pack_tokens(
            [EmittedToken(id, at * _TOKEN_FRAMES, _TOKEN_FRAMES, 0.99) for at, id in enumerate(ids)]
        )

    def encode(self, windows: Sequence[Samples]) -> Sequence[Samples]:
        if self._sleep_seconds and sum(map(len, windows)) > RATE:  # Shorter input is the warm-up at load.
            start = time.monotonic()
            time.sleep(self._sleep_seconds)
            with Path("batches").open("a") as file:
                print(start, time.monotonic(), file=file)
        return windows

    def search_context(self) -> AbstractContextManager[None]:
        return nullcontext()

    def search(self, windows: Sequence[Samples]) -> list[Tokens]:
        """The tokens leave no gap, so no window gets a second pass."""
        return [self._tokens[: len(window) // self._token_samples] for window in windows]


if __name__ == "__main__":
    seconds, batch_seconds = float(sys.argv[1]), int(sys.argv[2])
    unit._open_engine = lambda checkpoint, *_: FakeEngine(checkpoint, seconds, batch_seconds)
    unit._CPU_CUT_SECONDS = _MAX_WINDOW_SECONDS  # Audio is cut as for a GPU.
    sys.argv[1:] = ["worker", "fake"]
    runpy.run_module("speechfleet.tasks", run_name="__main__")
