"""What a kind's processor sends to its model, and what comes back. All of it is plain data, which can be pickled."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Piece(NamedTuple):
    """An input that is submitted to a model, such as a window of audio or a sentence."""

    input: Any
    #: How much of `Model.batch_size` the piece uses: 1, or for a recogniser its seconds of audio.
    weight: int = 1
    #: Whether a listener is waiting for the piece. If so, it runs without waiting for a batch to fill.
    is_awaited: bool = False


class Interim(NamedTuple):
    """The answer for a piece that needs more decode steps. `answer` is None while there is no new output."""

    answer: Any


#: A function that submits extra pieces, such as a second pass over a window, and waits for their answers.
RunModel = Callable[[Sequence[Piece]], list[Any]]
