"""A `pii` unit's input."""

from dataclasses import dataclass

from speechfleet.contract.results import Transcript


@dataclass(frozen=True)
class TranscriptPart:
    transcript: Transcript
    #: A transcript is always one part, since a name that is found anywhere is removed everywhere.
    place: str = "last"
