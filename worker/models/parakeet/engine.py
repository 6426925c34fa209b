"""The interface of the `parakeet` kind's engines, and the data that goes into and out of its model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.parakeet.keyword_trie import Trie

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


class Favouring(NamedTuple):
    """What the keyword search favours in one window."""

    trie: Trie
    #: A mask of the tokens that it must not write.
    banned: NDArray[np.bool_] | None = None


def emitted_tokens(steps: NDArray[np.float32], starts: NDArray[np.int64], blank: int) -> list[Tokens]:
    """Each window's tokens, from its decode steps as [windows, steps, fields]. Their frames count from `starts`."""
    is_emitted = steps[..., 0] != blank
    counts = is_emitted.sum(axis=1)
    emitted = steps[is_emitted].astype(np.float64)
    emitted[:, 1] -= starts.repeat(counts)
    return np.split(emitted, counts.cumsum()[:-1])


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

    def search_keywords(self, windows: Sequence[Encoded], favourings: Sequence[Favouring]) -> list[Tokens]:
        """Decode all windows together, by the beam search of `keywords.py`."""

    def search_context(self) -> AbstractContextManager[None]:
        """The context in which to search what has just been encoded. On a GPU, the next `encode` runs beside it."""
