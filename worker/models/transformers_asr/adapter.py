"""What the kind asks of a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from speechfleet.worker.audio.samples import Samples

if TYPE_CHECKING:
    from speechfleet.worker.models.runtime.pretrained import Batching


@dataclass(frozen=True)
class Options:
    """Windows are batched with those that have the same."""

    language: str | None = None
    prompt: str | None = None
    keywords: tuple[str, ...] = ()
    words: bool = False


@dataclass(frozen=True)
class Heard:
    text: str
    language: str | None = None
    #: Each with its start and end, in seconds of the window.
    words: Sequence[tuple[str, float, float]] = field(default=())
    #: The model was stopped at the limit of tokens.
    is_cut: bool = False


class Recognizer(Protocol):
    batching: "Batching"
    #: The names of the options that it can follow.
    takes: list[str]
    #: The longest window that it reads whole.
    max_seconds: float

    def __call__(self, sounds: Sequence[Samples], options: Options) -> list[Heard]:
        """The sounds are at the rate of its `batching`."""
