"""What the `parakeet` kind asks of the library that does its arithmetic."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import Samples

#: An engine's own array, with a row for each of a window's frames.
Encoded = Any


class Token(NamedTuple):
    id: int
    #: The encoder's frame at which it was written, and the frames that the model says it lasts.
    frame: int
    duration: int
    probability: float


#: A window's tokens, with a column for each field of `Token`.
Tokens = NDArray[np.float64]


class Query(NamedTuple):
    """A window for the model."""

    samples: Samples
    keywords: tuple[str, ...] = ()
    #: If it is given, the model may write no alphabet that this language lacks.
    language: str | None = None


def pack_tokens(tokens: Sequence[Token]) -> Tokens:
    return np.array(tokens, np.float64).reshape(-1, len(Token._fields))


def read_tokens(tokens: Tokens) -> list[Token]:
    return list(map(Token, *tokens[:, :3].T.astype(int).tolist(), tokens[:, 3].tolist()))


class Engine(Protocol):
    #: The most audio that a batch has memory for.
    batch_seconds: int

    def encode(self, windows: Sequence[Samples]) -> list[Encoded]:
        """From sound to what the joint network reads. No window changes another's result."""

    def search(self, windows: Sequence[Encoded]) -> list[Tokens]:
        """Greedily, and all windows together."""

    def step(
        self, frames: Sequence[Encoded], tokens: Sequence[int], states: Samples
    ) -> tuple[Samples, Samples]:
        """For a search that the kind steers. Each row has a frame, its last token, and the LSTM's state before that.

        Gives the logits of the tokens and then of the durations, and the state after the last token.
        """
