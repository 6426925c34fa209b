"""What a kind's processor sends to its model, and what comes back. All of it is plain data, which can be pickled."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Piece(NamedTuple):
    """What a model takes in one step, such as a window of audio or a sentence."""

    input: Any
    #: What it takes of a batch's budget: one, or a recogniser's seconds of audio.
    weight: int = 1
    #: A listener waits for it, so it waits neither for a full batch nor for its job's next pieces.
    is_awaited: bool = False


class Interim(NamedTuple):
    """A stepped model's answer for a piece that needs more steps. `answer` is None while there is nothing new."""

    answer: Any


#: Runs further pieces on the model, such as a second pass over a window, and waits for their answers.
RunModel = Callable[[Sequence[Piece]], list[Any]]
