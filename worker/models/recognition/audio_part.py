"""The part that an audio processor is given, and the base class of those processors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from speechfleet.contract.results import Diarization
from speechfleet.worker.audio.parts import Excerpt
from speechfleet.worker.audio.source import Source
from speechfleet.worker.audio.speaker import Speaker
from speechfleet.worker.audio.vad import Activity
from speechfleet.worker.models.base import ItemT, Processor, ValueT
from speechfleet.worker.models.pieces import RunModel


@dataclass(frozen=True)
class AudioPart:
    #: Identifies the job, so that a model can keep state across its parts.
    job_key: str
    number: int
    source: Source
    excerpt: Excerpt
    run_model: RunModel
    #: The enrolled voices that the job names.
    voices: Sequence[Speaker] = ()
    #: The diarizer's result, if the job ran on a diarizer first.
    speakers: Diarization | None = None
    #: The speaker name for each channel, by the channel's number from zero.
    channel_names: Mapping[int, str] = field(default_factory=dict)

    @property
    def place(self) -> str:
        return self.excerpt.place

    def share(self, until: float) -> float:
        """The fraction of the recording that lies between the part's start and the time `until`."""
        excerpt = self.excerpt
        whole = excerpt.end if excerpt.place == "last" else max(self.source.seconds, excerpt.end)
        return (until - excerpt.start) / (whole or 1)


class AudioProcessor(Processor[Any, AudioPart, ItemT, ValueT]):
    #: The VAD that finds the pauses at which a recording is cut into parts and windows.
    voice: Activity
