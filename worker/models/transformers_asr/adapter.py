"""The interface that the `transformers` kind needs from a CTC or generative model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from speechfleet.worker.audio.samples import Samples

if TYPE_CHECKING:
    from speechfleet.worker.models.runtime.pretrained import Batching


@dataclass(frozen=True)
class RecognizerOptions:
    """A job's decoding options. Only windows with equal options share a batch."""

    language: str | None = None
    prompt: str | None = None
    keywords: tuple[str, ...] = ()
    words: bool = False


@dataclass(frozen=True)
class RecognizedText:
    """A model's answer for one window."""

    text: str
    language: str | None = None
    #: The words, each with its start and end, in seconds from the window's start.
    words: Sequence[tuple[str, float, float]] = field(default=())
    #: Whether generation was stopped at the token limit.
    is_cut: bool = False


class Recognizer(Protocol):
    batching: "Batching"
    #: The fields of `RecognizerOptions` that the model supports.
    supported_options: list[str]
    #: The longest window that the model takes without truncating it.
    max_seconds: float

    def __call__(self, windows: Sequence[Samples], options: RecognizerOptions) -> list[RecognizedText]:
        """Transcribe windows, whose sample rate is `batching.rate`."""
