"""Voice activity detection (VAD): the interface, and the Silero model behind it."""

from collections.abc import Iterable, Iterator
from importlib.metadata import distribution
from pathlib import Path
from typing import Protocol

import numpy as np

from speechfleet.worker.audio.samples import FRAME, Samples, level, rechunk
from speechfleet.worker.models.runtime.onnx_sessions import open_session

#: Silero takes each frame together with this many samples before it.
_CONTEXT_SAMPLES = 64
_CHUNK_FRAMES = 256


class Vad(Protocol):
    """Gives each 32 ms frame a probability of speech. Over 0.5 is speech, and audio is cut where it is lowest."""

    def probabilities(self, samples: Samples) -> Samples: ...

    def scan(self, chunks: Iterable[Samples]) -> Iterator[tuple[Samples, Samples]]: ...


def silero_file() -> Path:
    # Only the model file is used, since importing `silero_vad` imports torch, which takes longer than a short job.
    return Path(str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")))


class SileroVad:
    def __init__(self, graph: Path | None = None) -> None:
        """`graph` is a faster equivalent of Silero's own file."""
        self._session = open_session(graph or silero_file(), "cpu", 1)

    def probabilities(self, samples: Samples) -> Samples:
        return np.concatenate(
            [np.zeros(0, np.float32), *(probabilities for _, probabilities in self.scan([samples]))]
        )

    def scan(self, chunks: Iterable[Samples]) -> Iterator[tuple[Samples, Samples]]:
        """Yield chunks of the samples, each with its frames' probabilities of speech."""
        hidden = cell = np.zeros((1, 1, 128), np.float32)
        context = np.zeros(_CONTEXT_SAMPLES, np.float32)
        for chunk in rechunk(chunks, _CHUNK_FRAMES * FRAME):
            padded = np.concatenate([context, level(chunk), np.zeros(-len(chunk) % FRAME, np.float32)])
            context = padded[-_CONTEXT_SAMPLES:]
            if not chunk.any():
                yield chunk, np.zeros(len(padded) // FRAME, np.float32)
                continue
            frames = np.lib.stride_tricks.sliding_window_view(padded, _CONTEXT_SAMPLES + FRAME)[::FRAME]
            probabilities, hidden, cell = self._session.run(
                ["speech_probs", "hn", "cn"], {"input": np.ascontiguousarray(frames), "h": hidden, "c": cell}
            )
            yield chunk, probabilities.reshape(-1)
