"""How likely each 32 ms of audio is to be speech, by the Silero model."""

from collections.abc import Iterable, Iterator
from importlib.metadata import distribution
from pathlib import Path
from typing import Protocol

import numpy as np

from speechfleet.worker.audio.samples import FRAME, Samples, in_blocks, level
from speechfleet.worker.models.runtime.onnx_sessions import open_session

_CONTEXT = 64
_BLOCK_FRAMES = 256


class Activity(Protocol):
    """Returns each frame a value from 0 to 1. Over a half is speech, and the lowest values are the clearest pauses."""

    def probabilities(self, samples: Samples) -> Samples: ...

    def scan(self, runs: Iterable[Samples]) -> Iterator[tuple[Samples, Samples]]: ...


class VoiceActivity:
    def __init__(self) -> None:
        # Importing the package would import torch, which takes longer than a short job.
        model = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
        self._session = open_session(Path(str(model)), "cpu", 1)

    def probabilities(self, samples: Samples) -> Samples:
        return np.concatenate(
            [np.zeros(0, np.float32), *(probabilities for _, probabilities in self.scan([samples]))]
        )

    def scan(self, runs: Iterable[Samples]) -> Iterator[tuple[Samples, Samples]]:
        """Blocks of the samples, each with a probability of speech for every frame."""
        hidden = cell = np.zeros((1, 1, 128), np.float32)
        context = np.zeros(_CONTEXT, np.float32)
        for block in in_blocks(runs, _BLOCK_FRAMES * FRAME):
            padded = np.concatenate([context, level(block), np.zeros(-len(block) % FRAME, np.float32)])
            context = padded[-_CONTEXT:]
            if not block.any():
                yield block, np.zeros(len(padded) // FRAME, np.float32)
                continue
            frames = np.lib.stride_tricks.sliding_window_view(padded, _CONTEXT + FRAME)[::FRAME]
            probabilities, hidden, cell = self._session.run(
                ["speech_probs", "hn", "cn"], {"input": np.ascontiguousarray(frames), "h": hidden, "c": cell}
            )
            yield block, probabilities.reshape(-1)
