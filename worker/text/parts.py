"""A part of a text, as a kind that speaks is given it."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from speechfleet.contract.limits import MAX_READING_CHARACTERS
from speechfleet.contract.requests import SpeakRequest
from speechfleet.contract.script import Reading, Script
from speechfleet.contract.speech import Sentence
from speechfleet.contract.ssml import read_ssml
from speechfleet.worker.audio.speaker import Speaker
from speechfleet.worker.models.pieces import RunModel
from speechfleet.worker.text.pronunciations import Lexicon
from speechfleet.worker.text.sentences import Break, Cut, count_parts, cuts, seam

#: A rough pace, for time limits.
CHARACTERS_PER_SECOND = 15

#: A built-in voice's name, or an enrolled speaker.
Voice = str | Speaker


def script_of(request: SpeakRequest) -> Script:
    if request.markup == "markdown":
        from speechfleet.worker.text.markdown import read_markdown

        return read_markdown(request.text)
    return read_ssml(request.text) if request.markup == "ssml" else Script(request.text)


def name_of(voice: Voice) -> str:
    return voice if isinstance(voice, str) else voice.name


class OutputFolder(Protocol):
    """Where a job's sound goes. Each method gives a URL."""

    def save(self, sentence: bytes) -> str: ...

    def join(self, sentences: Sequence[Sentence]) -> tuple[str, int]:
        """Join the sentences. Returns the file's URL and size."""


@dataclass
class TextPart:
    script: Script
    number: int
    output_folder: OutputFolder
    #: The job's own voice, and the others by the names that the script has for them.
    voice: Voice
    other_voices: Mapping[str, Voice] = field(default_factory=dict)
    #: Finds a built-in voice of the fleet that speaks a language.
    voice_for: Callable[[str], str | None] = lambda _: None
    run_model: RunModel = list
    #: Tells the job's client of a download.
    announce: Callable[[str, float | None], None] = lambda *_: None

    @property
    def text(self) -> str:
        return self.script.text

    @property
    def place(self) -> str:
        return "middle" if self.number + 1 < count_parts(self.text) else "last"

    @property
    def seconds(self) -> float:
        return len(self.text) / CHARACTERS_PER_SECOND

    @cached_property
    def start(self) -> int:
        return seam(self.text, self.number).at

    def voice_at(self, place: int) -> Voice:
        name = self.script.style_at(place).voice
        return self.voice if name is None else self.other_voices[name]

    def readings(self, lexicon: Lexicon) -> list[Reading]:
        """Those of the markup, and the lexicon's wherever the markup has none."""
        start = max(0, self.start - MAX_READING_CHARACTERS)
        end = seam(self.text, self.number + 1).at + MAX_READING_CHARACTERS
        marked = self.script.readings
        marked = marked[bisect_left(marked, (start,)) : bisect_left(marked, (end,))]
        found = lexicon.find(self.text, start, end)
        free = (
            own for own in found if not any(each.start < own.end and own.start < each.end for each in marked)
        )
        return sorted([*marked, *free])

    def cuts(self, start: int, most: int, readings: Sequence[Reading]) -> Iterator[Cut]:
        end, breaks = seam(self.text, self.number + 1), self.script.breaks
        asked = breaks[bisect_right(breaks, start) : bisect_left(breaks, end.at)]
        for stop in (*(Cut(at, Break.WORD) for at in asked), end):
            for cut in cuts(self.text, start, stop, most):
                if cut == stop or not any(each.start < cut.at < each.end for each in readings):
                    yield cut
            start = stop.at
