"""The interface of the `whisper` kind's engines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import Samples

Features = TypeVar("Features")
Encoded = TypeVar("Encoded")


@dataclass(frozen=True)
class Hypothesis:
    """The result of decoding one window once. Its tokens include timestamps."""

    tokens: list[int]
    #: False if decoding was stopped, by the token limit or a loop, before the model's end token.
    finished: bool
    mean_log_probability: float
    no_speech_probability: float


@dataclass(frozen=True)
class PositionSpans:
    """Ranges of a window's encoder positions to detect the language in.

    The window's first `audio_positions` positions hold audio, and the rest are padding.
    """

    ranges: Sequence[range]
    audio_positions: int


@dataclass(frozen=True)
class KnownText:
    """Tokens to align to the first `audio_positions` of a window."""

    prompt: list[int]
    tokens: list[int]
    audio_positions: int


@dataclass(frozen=True)
class Alignment:
    #: The timing heads' mean cross-attention to the audio, with a row for each token and one for the text's end.
    attention: NDArray[np.floating[Any]]
    #: Each token's probability.
    probabilities: list[float]


class Engine(Protocol[Features, Encoded]):
    #: The maximum seconds of audio in a batch, as memory allows.
    batch_seconds: int

    def features(self, samples: Samples) -> Features:
        """The host's share of preparing a window for `encode`, such as its spectrogram. Any thread may call this."""

    def encode(self, features: Sequence[Features], *, short: bool) -> list[Encoded]:
        """Run the encoder. With `short`, it skips most of the silence that pads a window to 30 s."""

    def languages(self, windows: Sequence[Encoded], spans: Sequence[PositionSpans]) -> list[Samples]:
        """Each window's probabilities as [spans, languages], in the order of `Vocabulary.languages`."""

    def generate(
        self, windows: Sequence[Encoded], prompts: Sequence[list[int]], temperature: float
    ) -> list[Hypothesis]:
        """Decode with timestamps, greedily at temperature 0. The prompts may differ in length."""

    def align(self, windows: Sequence[Encoded], texts: Sequence[KnownText]) -> list[Alignment]:
        """Run the decoder over each window's text."""

    def release_memory(self) -> None:
        """Free the host memory of earlier batches. Batches differ in shape, so memory would otherwise keep growing."""
