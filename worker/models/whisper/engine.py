"""What the `whisper` kind asks of the library that does its arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import Samples

Features = TypeVar("Features")
Encoded = TypeVar("Encoded")


@dataclass(frozen=True)
class Attempt:
    """One window's tokens, timestamps among them."""

    tokens: list[int]
    #: False if decoding was stopped before the model ended it.
    finished: bool
    mean_log_probability: float
    no_speech_probability: float


@dataclass(frozen=True)
class Spans:
    """Ranges of one window's encoder positions. The first `heard` positions hold audio, and the rest padding."""

    each: Sequence[range]
    heard: int


class Engine(Protocol[Features, Encoded]):
    #: The most audio that a batch has memory for.
    batch_seconds: int

    def features(self, samples: Samples) -> Features:
        """The host's share of the work on a window. Any thread may call it."""

    def encode(self, features: Sequence[Features], *, short: bool) -> list[Encoded]:
        """Run the encoder. `short` spares it most of the silence that pads a window to 30 s."""

    def languages(self, windows: Sequence[Encoded], spans: Sequence[Spans]) -> list[list[dict[str, float]]]:
        """The probability of each language in each span of each window."""

    def generate(
        self, windows: Sequence[Encoded], prompts: Sequence[list[int]], temperature: float
    ) -> list[Attempt]:
        """Decode with timestamps, greedily at temperature 0. The prompts may differ in length."""

    def align(
        self, window: Encoded, prompt: list[int], tokens: list[int], heard: int
    ) -> tuple[NDArray[np.int64], list[float]]:
        """Each token's start and the last one's end, within the first `heard` positions, and their probabilities."""

    def release_memory(self) -> None:
        """Free the host memory of earlier batches. Each has other shapes, so it would keep growing."""
