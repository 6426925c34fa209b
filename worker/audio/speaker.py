"""An enrolled voice, as a kind sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import Field

from speechfleet.contract.results import Diarization
from speechfleet.worker.audio.source import Source

if TYPE_CHECKING:
    from numpy.typing import NDArray

Arrays = Mapping[str, "NDArray[Any]"]
#: A function that derives arrays, such as an embedding, from a voice's reference recording. It may use the device.
Extract = Callable[[Source], Arrays]


@dataclass(frozen=True)
class Speaker:
    """One version (`generation`) of an enrolled voice. Each upload of a reference recording makes a new generation."""

    name: str
    generation: int
    #: Where the speaker cache finds the reference: the voice's record, or the URL of a job's own recording.
    origin: Any


class FoundSpeakers(Diarization):
    """The diarizer's result, as the recogniser receives it. With split channels, it has no turns."""

    #: The enrolled voice on each channel that has one, by the channel's number from zero.
    channels: dict[int, str] = Field(default={})
