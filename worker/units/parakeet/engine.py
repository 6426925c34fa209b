"""What the `parakeet` kind asks of the library that does its arithmetic."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from speechfleet.worker.audio.samples import Samples

#: An engine's own array, with a row for each of a window's frames.
Encoded = Any


class Token(NamedTuple):
    id: int
    #: The encoder's frame at which it was written, and the frames that the model says it lasts.
    frame: int
    duration: int
    probability: float


class Engine(Protocol):
    #: The most audio that a batch has memory for.
    batch_seconds: int

    def encode(self, windows: Sequence[Samples]) -> list[Encoded]:
        """From sound to what the joint network reads. No window changes another's result."""

    def search(self, windows: Sequence[Encoded]) -> list[list[Token]]:
        """Greedily, and all windows together."""

    def step(
        self, frames: Sequence[Encoded], tokens: Sequence[int], states: Samples
    ) -> tuple[Samples, Samples]:
        """For a search that the kind steers. Each row has a frame, its last token, and the LSTM's state before that.

        Gives the logits of the tokens and then of the durations, and the state after the last token.
        """
