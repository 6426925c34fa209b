"""The part that an audio processor is given, and the base class of those processors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from speechfleet.contract.results import Diarization
from speechfleet.worker.audio.parts import DecodedPart
from speechfleet.worker.audio.source import Source
from speechfleet.worker.audio.speaker import Speaker
from speechfleet.worker.audio.vad import Vad
from speechfleet.worker.models.base import ItemT, Processor, ValueT
from speechfleet.worker.models.pieces import RunModel


@dataclass(frozen=True)
class AudioPart:
    #: Identifies the job, so that a model can keep state across its parts.
    job_key: str
    number: int
    source: Source
    decoded: DecodedPart
    run_model: RunModel
    #: The enrolled voices that the job names.
    voices: Sequence[Speaker] = ()
    #: The diarizer's result, if the job ran on a diarizer first.
    speakers: Diarization | None = None
    #: The speaker name for each channel, by the channel's number from zero.
    channel_names: Mapping[int, str] = field(default_factory=dict)

    @property
    def place(self) -> str:
        return self.decoded.place

    def progress_at(self, until: float) -> float:
        """The fraction of the recording that lies between the part's start and the time `until`."""
        decoded = self.decoded
        whole = decoded.end if decoded.place == "last" else max(self.source.seconds, decoded.end)
        return (until - decoded.start) / (whole or 1)


class AudioProcessor(Processor[Any, AudioPart, ItemT, ValueT]):
    #: The VAD that finds the pauses at which a recording is cut into parts and windows.
    vad: Vad
