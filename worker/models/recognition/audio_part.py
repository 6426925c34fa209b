"""A part of a recording, as a processor is given it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from speechfleet.contract.results import Diarization
from speechfleet.worker.audio.parts import Excerpt
from speechfleet.worker.audio.source import Source
from speechfleet.worker.audio.speaker import Speaker
from speechfleet.worker.audio.vad import Activity
from speechfleet.worker.models.base import Item, Processor, Value
from speechfleet.worker.models.pieces import RunModel


@dataclass(frozen=True)
class AudioPart:
    #: The same for all parts of one job.
    job_key: str
    number: int
    source: Source
    excerpt: Excerpt
    run_model: RunModel
    #: The enrolled voices that the job names.
    voices: Sequence[Speaker] = ()
    #: What the job's first unit found.
    speakers: Diarization | None = None
    #: By the channels' numbers, from zero.
    channel_names: Mapping[int, str] = field(default_factory=dict)

    @property
    def place(self) -> str:
        return self.excerpt.place

    def share(self, until: float) -> float:
        """How much of the recording lies between the part's start and this time."""
        excerpt = self.excerpt
        whole = excerpt.end if excerpt.place == "last" else max(self.source.seconds, excerpt.end)
        return (until - excerpt.start) / (whole or 1)


class AudioProcessor(Processor[Any, AudioPart, Item, Value]):
    #: Finds the pauses at which the recording is cut into parts.
    voice: Activity
