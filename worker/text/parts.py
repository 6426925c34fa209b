"""A part of a text, as a kind that speaks is given it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from speechfleet.contract.speech import Sentence
from speechfleet.worker.audio.speaker import Speaker
from speechfleet.worker.text.sentences import Cut, count_parts, cuts, seam

#: A rough pace, for time limits.
CHARACTERS_PER_SECOND = 15


class OutputFolder(Protocol):
    """Where a job's sound goes. Each method gives a URL."""

    def save(self, sentence: bytes) -> str: ...

    def join(self, sentences: Sequence[Sentence]) -> tuple[str, int]:
        """Join the sentences. Returns the file's URL and size."""


@dataclass
class TextPart:
    text: str
    number: int
    output_folder: OutputFolder
    #: A built-in voice's name, or an enrolled speaker.
    voice: str | Speaker

    @property
    def place(self) -> str:
        return "middle" if self.number + 1 < count_parts(self.text) else "last"

    @property
    def expects_more(self) -> bool:
        return self.place == "middle"

    @property
    def seconds(self) -> float:
        return len(self.text) / CHARACTERS_PER_SECOND

    @property
    def start(self) -> int:
        return seam(self.text, self.number).at

    def cuts(self, start: int, most: int) -> Iterator[Cut]:
        return cuts(self.text, start, seam(self.text, self.number + 1), most)

    def finish(self) -> None:
        """A text part has nothing to release."""
