"""Grouping a transcript's segments into paragraphs."""

from collections.abc import Iterable
from dataclasses import dataclass

from speechfleet.contract.results import Segment
from speechfleet.contract.words import ends_sentence, join_texts

#: A pause this long ends a paragraph, and in the middle of a sentence it takes twice as long.
_PAUSE_SECONDS = 1.5
#: Someone who never pauses gets a new paragraph at the first sentence's end after this time, or else at twice it.
_LONG_SECONDS = 60


@dataclass(frozen=True)
class Paragraph:
    """Consecutive segments of one speaker. There is at least one."""

    segments: list[Segment]

    @property
    def start(self) -> float:
        return self.segments[0].start

    @property
    def end(self) -> float:
        return max(each.end for each in self.segments)

    @property
    def speaker(self) -> str | None:
        return self.segments[0].speaker

    @property
    def text(self) -> str:
        return join_texts(" ".join(each.text.split()) for each in self.segments)


def make_paragraphs(segments: Iterable[Segment]) -> list[Paragraph]:
    """A paragraph ends at a pause or a change of speaker. Segments with no text are left out."""
    paragraphs: list[Paragraph] = []
    for segment in segments:
        if not segment.text.strip():
            continue
        if paragraphs and _continues(paragraphs[-1], segment):
            paragraphs[-1].segments.append(segment)
        else:
            paragraphs.append(Paragraph([segment]))
    return paragraphs


def _continues(paragraph: Paragraph, segment: Segment) -> bool:
    last = paragraph.segments[-1]
    patience = 1 if ends_sentence(last.text) else 2
    return (
        segment.speaker == paragraph.speaker
        and segment.start - last.end < patience * _PAUSE_SECONDS
        and segment.start - paragraph.start < patience * _LONG_SECONDS
    )
