"""The interface of the `parakeet` kind's engines, and the data that goes into and out of its model."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import Samples

#: A window's encoder output, in the engine's own array type, with a row for each frame.
Encoded = Any


class EmittedToken(NamedTuple):
    id: int
    #: The encoder frame at which the token was emitted, and its predicted duration in frames.
    frame: int
    duration: int
    probability: float


#: A window's tokens as one array, which pickles cheaply: a row for each token, and a column for each field.
Tokens = NDArray[np.float64]


class ParakeetInput(NamedTuple):
    """The model's input for one window."""

    samples: Samples
    keywords: tuple[str, ...] = ()
    #: If a language is given, tokens in alphabets that it doesn't use are banned.
    language: str | None = None


def pack_tokens(tokens: Sequence[EmittedToken]) -> Tokens:
    return np.array(tokens, np.float64).reshape(-1, len(EmittedToken._fields))


def read_tokens(tokens: Tokens) -> list[EmittedToken]:
    ids, frames, durations = tokens[:, :3].T.astype(int).tolist()
    return list(map(EmittedToken, ids, frames, durations, tokens[:, 3].tolist()))


def mean_probability(tokens: Sequence[EmittedToken]) -> float:
    return sum(token.probability for token in tokens) / len(tokens) if tokens else 0


class Engine(Protocol):
    #: The maximum seconds of audio in a batch, as memory allows.
    batch_seconds: int

    def encode(self, windows: Sequence[Samples]) -> list[Encoded]:
        """Run the encoder and its projection for the joint network. No window affects another's output."""

    def search(self, windows: Sequence[Encoded]) -> list[Tokens]:
        """Decode all windows together, greedily."""

    def decode_step(
        self, frames: Sequence[Encoded], tokens: Sequence[int], states: Samples
    ) -> tuple[Samples, Samples]:
        """Run one decode step, for a search outside the engine such as the keyword search.

        Each row has an encoder frame, its last token, and the LSTM's state before that token. Returns the logits
        (tokens first, then durations) and the state after that token.
        """
