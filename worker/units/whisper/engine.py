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
    mean_log_chance: float
    no_speech_chance: float


@dataclass(frozen=True)
class Spans:
    """Stretches of one window's positions, of which the first `heard` hold sound."""

    each: Sequence[range]
    heard: int


class Engine(Protocol[Features, Encoded]):
    #: The most audio that a batch has memory for.
    batch_seconds: int
    #: Whether the encoder pads a batch to its longest window.
    pads: bool
    #: Whether one call of `generate` may have prompts of several lengths.
    mixes_prompts: bool

    def features(self, samples: Samples) -> Features:
        """The host's share of the work on a window. Any thread may call it."""

    def encode(self, features: Sequence[Features], *, short: bool) -> list[Encoded]:
        """Run the encoder. `short` spares it most of the silence that pads a window to 30 s."""

    def languages(self, windows: Sequence[Encoded], spans: Sequence[Spans]) -> list[list[dict[str, float]]]:
        """The probability of each language in each span of each window."""

    def generate(
        self, windows: Sequence[Encoded], prompts: Sequence[list[int]], temperature: float
    ) -> list[Attempt]:
        """Decode with timestamps, greedily at temperature 0."""

    def align(
        self, window: Encoded, prompt: list[int], tokens: list[int], heard: int
    ) -> tuple[NDArray[np.int64], list[float]]:
        """The position at which each token begins and the last ends, among the first `heard`, and each one's chance."""

    def give_back(self) -> None:
        """Return the host memory that earlier batches used. Each has other shapes, so it would creep up."""
