"""Replacing the personal data in a transcript with labels, while keeping the times of its segments and words."""

import bisect
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

from speechfleet.contract.requests import OPT_IN_KINDS, Redaction
from speechfleet.contract.results import Segment, Transcript, Word
from speechfleet.contract.words import join_texts, locate, word_spans
from speechfleet.worker.text.redaction.detection import detect
from speechfleet.worker.text.redaction.entities import Entity
from speechfleet.worker.text.redaction.tokens import Detection


@dataclass(frozen=True, order=True)
class _Replacement:
    start: int
    end: int
    label: str
    #: Whether the redacted span began in the previous segment.
    is_continuation: bool = False


def text_to_search(transcript: Transcript, preceding_text: str | None) -> str:
    """The text in which a model's entities are placed: a line for any preceding text, and one for each segment."""
    return _lines(transcript.segments, preceding_text)


def redact(
    transcript: Transcript,
    kinds: Collection[str],
    preceding_text: str | None = None,
    entities: Sequence[Entity] = (),
) -> Transcript:
    """`preceding_text` marks the transcript as cut from longer speech, and is the redacted text before the cut."""
    segments = transcript.segments
    wanted = {*kinds, *(set(get_args(Redaction)) - OPT_IN_KINDS if "all" in kinds else ())}
    replacements: list[list[_Replacement]] = [[] for _ in segments]
    cut_at = None if preceding_text is None else len(preceding_text) + 1
    for number, chosen in enumerate(_reading_orders(segments)):
        text = _lines([segments[at] for at in chosen], preceding_text)
        detections = detect(text, wanted, transcript.language, cut_at, () if number else entities)
        lengths = (len(segments[at].text) + 1 for at in chosen)
        starts = list(itertools.accumulate(lengths, initial=cut_at or 0))
        for found in _labelled(text, detections, wanted):
            first = max(0, bisect.bisect_right(starts, found.start) - 1)
            for at in range(first, bisect.bisect_left(starts, found.end)):
                start = max(0, found.start - starts[at])
                end = min(found.end, starts[at + 1] - 1) - starts[at]
                is_continuation = at > first and chosen[at - 1] == chosen[at] - 1
                replacements[chosen[at]].append(_Replacement(start, end, found.label, is_continuation))
    if not any(replacements):
        return transcript
    kept: list[Segment] = []
    for segment, merged in zip(segments, map(_merged, replacements), strict=True):
        new = _with_labels(segment, merged) if merged else segment
        if merged and merged[0].is_continuation and kept[-1].speaker == segment.speaker:
            new = _join_segments(kept.pop(), new, merged[0].label)
        kept.append(new)
    return transcript.model_copy(update={"segments": kept, "text": join_texts(each.text for each in kept)})


def _reading_orders(segments: Sequence[Segment]) -> list[list[int]]:
    """The sequences of segments to search, as indices.

    Each speaker is also read alone, since another may interrupt a number. And the segments are also read in order of
    their ends, since a long one on another channel may start before the question that it answers.
    """
    by_start = list(range(len(segments)))
    by_speaker: dict[str | None, list[int]] = {}
    for at, segment in enumerate(segments):
        by_speaker.setdefault(segment.speaker, []).append(at)
    if len(by_speaker) <= 1:
        return [by_start]
    by_end = sorted(by_start, key=lambda at: segments[at].end)
    return [by_start, *by_speaker.values(), *([by_end] if by_end != by_start else [])]


def _lines(segments: Sequence[Segment], preceding_text: str | None) -> str:
    preceding = [] if preceding_text is None else [preceding_text]
    return "\n".join([*preceding, *(each.text for each in segments)])


def _labelled(text: str, detections: Sequence[Detection], wanted: Collection[str]) -> Iterator[_Replacement]:
    for found in detections:
        if kind := next((each for each in found.kinds if each in wanted), None):
            # Include an opening parenthesis that is closed inside the span, as in "(415) 555-0132".
            has_opening = text[found.start - 1 : found.start] == "(" and ")" in text[found.start : found.end]
            yield _Replacement(
                found.start - 1 if has_opening else found.start, found.end, f"[{kind.upper()}]"
            )


def _merged(replacements: Sequence[_Replacement]) -> list[_Replacement]:
    """Merge overlapping replacements. The earliest one gives the label, and on a tie the one that was found first."""
    merged: list[_Replacement] = []
    for replacement in sorted(replacements, key=lambda each: each.start):
        if merged and replacement.start < merged[-1].end:
            last = merged.pop()
            replacement = _Replacement(
                last.start, max(last.end, replacement.end), last.label, last.is_continuation
            )
        merged.append(replacement)
    return merged


def _with_labels(segment: Segment, replacements: Sequence[_Replacement]) -> Segment:
    """The replacements must be in order, with no overlaps."""
    starts = [each.start for each in replacements]

    def is_inside_replacement(at: int) -> bool:
        index = bisect.bisect_left(starts, at)
        return index > 0 and at < replacements[index - 1].end

    def rewritten(start: int, end: int) -> str:
        fragments = []
        for each in replacements[bisect.bisect_left(starts, start) : bisect.bisect_left(starts, end)]:
            fragments += [segment.text[start : each.start], each.label]
            start = each.end
        return "".join([*fragments, segment.text[start:end]])

    given = segment.words or []
    spans = locate([word.word for word in given], segment.text)
    if not spans:
        # The timed words don't match the text, so the text's own words are spread evenly over the segment.
        spans = word_spans(segment.text) if given else []
        pace = (segment.end - segment.start) / len(segment.text)
        given = [
            Word(word="", start=segment.start + pace * first, end=segment.start + pace * last)
            for first, last in spans
        ]
    groups: list[list[int]] = []
    for at, (start, _) in enumerate(spans):
        if not is_inside_replacement(start):
            groups.append([])
        groups[-1].append(at)
    words = []
    for group in groups:
        head, tail = group[0], group[-1]
        update = {"word": rewritten(spans[head][0], spans[tail][1]), "end": given[tail].end}
        words.append(given[head].model_copy(update=update))
    return segment.model_copy(update={"text": rewritten(0, len(segment.text)), "words": words})


def _join_segments(first: Segment, second: Segment, label: str) -> Segment:
    """Join two segments that a redacted span runs across, so that it gets only one label."""
    text = first.text[: first.text.rindex("[")] + label + second.text.partition(label)[2]
    words = [*(first.words or ()), *(second.words or ())]
    if first.words and second.words:
        before, after = first.words[-1], second.words[0]
        word = before.word.rpartition("[")[0] + label + after.word.partition(label)[2]
        words[len(first.words) - 1 : len(first.words) + 1] = [
            before.model_copy(update={"word": word, "end": after.end})
        ]
    return first.model_copy(update={"text": text, "end": max(first.end, second.end), "words": words})
