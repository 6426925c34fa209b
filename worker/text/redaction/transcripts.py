"""Putting labels in place of what was found in a transcript, and keeping the times."""

import bisect
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from speechfleet.contract.results import Segment, Transcript, Word
from speechfleet.contract.words import join_texts, locate, word_spans
from speechfleet.worker.text.redaction.cues import find_cues
from speechfleet.worker.text.redaction.digit_runs import DigitRuns
from speechfleet.worker.text.redaction.emails import find_emails
from speechfleet.worker.text.redaction.ibans import find_ibans
from speechfleet.worker.text.redaction.numbers import read_numbers
from speechfleet.worker.text.redaction.tokens import tokenize


@dataclass(frozen=True, order=True)
class _Cut:
    start: int
    end: int
    label: str
    #: It began in the segment before.
    goes_on: bool = False


def redact(transcript: Transcript, kinds: Collection[str]) -> Transcript:
    """The text is searched whole, and again for each speaker, since another may talk in between."""
    segments = transcript.segments
    by_speaker: dict[str | None, list[int]] = {}
    for at, segment in enumerate(segments):
        by_speaker.setdefault(segment.speaker, []).append(at)
    cuts: list[list[_Cut]] = [[] for _ in segments]
    for chosen in (range(len(segments)), *(by_speaker.values() if len(by_speaker) > 1 else ())):
        starts = [0, *itertools.accumulate(len(segments[at].text) + 1 for at in chosen)]
        for cut in _search(" ".join(segments[at].text for at in chosen), kinds, transcript.language):
            first = bisect.bisect_right(starts, cut.start) - 1
            for place in range(first, bisect.bisect_left(starts, cut.end)):
                start, end = (
                    max(0, cut.start - starts[place]),
                    min(cut.end, starts[place + 1] - 1) - starts[place],
                )
                goes_on = place > first and chosen[place - 1] == chosen[place] - 1
                cuts[chosen[place]].append(_Cut(start, end, cut.label, goes_on))
    if not any(cuts):
        return transcript
    kept: list[Segment] = []
    for segment, own in zip(segments, map(_merged, cuts), strict=True):
        new = _with_labels(segment, own) if own else segment
        if own and own[0].goes_on and kept[-1].speaker == segment.speaker:
            new = _joined(kept.pop(), new, own[0].label)
        kept.append(new)
    return transcript.model_copy(update={"segments": kept, "text": join_texts(each.text for each in kept)})


def _search(text: str, wanted: Collection[str], language: str | None) -> Iterator[_Cut]:
    tokens = tokenize(text)
    numbers = read_numbers(tokens, language)
    cues = find_cues(tokens, numbers)
    ibans = list(find_ibans(tokens, numbers, cues))
    edges = [edge for each in ibans for edge in (each.start, each.end)]
    rest = [number for number in numbers if not bisect.bisect_right(edges, tokens[number.first].start) % 2]
    for found in (*ibans, *DigitRuns(tokens, rest, cues).findings(), *find_emails(text, tokens)):
        if kind := next((each for each in found.kinds if each in wanted or "all" in wanted), None):
            # As in "(415) 555-0132".
            opens = text[found.start - 1 : found.start] == "(" and ")" in text[found.start : found.end]
            yield _Cut(found.start - opens, found.end, f"[{kind.upper()}]")


def _merged(cuts: Sequence[_Cut]) -> list[_Cut]:
    """Of those that overlap, the first to begin gives the label, and among these the first to be found."""
    merged: list[_Cut] = []
    for cut in sorted(cuts, key=lambda each: each.start):
        if merged and cut.start < merged[-1].end:
            last = merged.pop()
            cut = _Cut(last.start, max(last.end, cut.end), last.label, last.goes_on)
        merged.append(cut)
    return merged


def _with_labels(segment: Segment, cuts: Sequence[_Cut]) -> Segment:
    def rewritten(start: int, end: int) -> str:
        pieces = []
        for cut in (each for each in cuts if start <= each.start < end):
            pieces += [segment.text[start : cut.start], cut.label]
            start = cut.end
        return "".join([*pieces, segment.text[start:end]])

    given = segment.words or []
    if not (spans := locate([word.word for word in given], segment.text)):
        # Words that don't spell the text can't be told apart, so they are spread over the segment.
        spans, pace = (
            word_spans(segment.text) if given else [],
            (segment.end - segment.start) / len(segment.text),
        )
        given = [
            Word(word="", start=segment.start + pace * first, end=segment.start + pace * last)
            for first, last in spans
        ]
    groups: list[list[int]] = []
    for at, (start, _) in enumerate(spans):
        if not any(cut.start < start < cut.end for cut in cuts):
            groups.append([])
        groups[-1].append(at)
    words = [
        given[own[0]].model_copy(
            update={"word": rewritten(spans[own[0]][0], spans[own[-1]][1]), "end": given[own[-1]].end}
        )
        for own in groups
    ]
    return segment.model_copy(update={"text": rewritten(0, len(segment.text)), "words": words})


def _joined(first: Segment, second: Segment, label: str) -> Segment:
    """One segment with one label, from two that each have a share of the same thing."""
    text = first.text[: first.text.rindex("[")] + label + second.text.partition(label)[2]
    words = [*(first.words or ()), *(second.words or ())]
    if first.words and second.words:
        before, after = first.words[-1], second.words[0]
        word = before.word.rpartition("[")[0] + label + after.word.partition(label)[2]
        words[len(first.words) - 1 : len(first.words) + 1] = [
            before.model_copy(update={"word": word, "end": after.end})
        ]
    return first.model_copy(update={"text": text, "end": max(first.end, second.end), "words": words})
