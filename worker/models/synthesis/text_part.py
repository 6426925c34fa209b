"""A part of a text, as the processor of a text-to-speech kind gets it."""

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

#: A rough speaking rate, from which a job's length is estimated for its time limit.
_CHARACTERS_PER_SECOND = 15

#: A built-in voice's name, or an enrolled speaker.
Voice = str | Speaker


def script_of(request: SpeakRequest) -> Script:
    if request.markup == "markdown":
        from speechfleet.worker.text.markdown import read_markdown

        return read_markdown(request.text)
    return read_ssml(request.text) if request.markup == "ssml" else Script(request.text)


def voice_name(voice: Voice) -> str:
    return voice if isinstance(voice, str) else voice.name


class OutputFolder(Protocol):
    """The storage folder for a job's audio."""

    def save(self, sentence: bytes) -> str:
        """Store one encoded sentence, and return its URL."""

    def join(self, sentences: Sequence[Sentence]) -> tuple[str, int]:
        """Join the stored sentences into one file, and return its URL and size."""


@dataclass
class TextPart:
    script: Script
    number: int
    output_folder: OutputFolder
    #: The job's main voice.
    voice: Voice
    #: The voices that the script's markup switches to, by the names that it uses.
    other_voices: Mapping[str, Voice] = field(default_factory=dict)
    #: Finds one of the fleet's built-in voices for a language, to suggest in a warning.
    voice_for: Callable[[str], str | None] = lambda _: None
    run_model: RunModel = list
    #: Reports a download's progress to the job's client.
    announce: Callable[[str, float | None], None] = lambda *_: None

    @property
    def text(self) -> str:
        return self.script.text

    @property
    def place(self) -> str:
        return "middle" if self.number + 1 < count_parts(self.text) else "last"

    @property
    def seconds(self) -> float:
        return len(self.text) / _CHARACTERS_PER_SECOND

    @cached_property
    def start(self) -> int:
        return seam(self.text, self.number).at

    def voice_at(self, position: int) -> Voice:
        name = self.script.style_at(position).voice
        return self.voice if name is None else self.other_voices[name]

    def readings(self, lexicon: Lexicon) -> list[Reading]:
        """The custom pronunciations in and near this part. The markup's override the lexicon's where they overlap."""
        start = max(0, self.start - MAX_READING_CHARACTERS)
        end = seam(self.text, self.number + 1).at + MAX_READING_CHARACTERS
        marked = self.script.readings
        marked = marked[bisect_left(marked, (start,)) : bisect_left(marked, (end,))]
        found = lexicon.find(self.text, start, end)
        free = (
            reading
            for reading in found
            if not any(each.start < reading.end and reading.start < each.end for each in marked)
        )
        return sorted([*marked, *free])

    def cuts(self, start: int, max_characters: int, readings: Sequence[Reading]) -> Iterator[Cut]:
        """Where each of the part's utterances ends, from `start` on. A custom pronunciation's span is kept whole."""
        end = seam(self.text, self.number + 1)
        breaks = self.script.breaks
        marked = breaks[bisect_right(breaks, start) : bisect_left(breaks, end.at)]
        for stop in (*(Cut(at, Break.WORD) for at in marked), end):
            for cut in cuts(self.text, start, stop, max_characters):
                if cut == stop or not any(each.start < cut.at < each.end for each in readings):
                    yield cut
            start = stop.at
