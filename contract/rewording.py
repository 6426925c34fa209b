"""Changing the words of segments while keeping their times."""

import bisect
import difflib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from speechfleet.contract.results import Segment, Word
from speechfleet.contract.words import UNSPACED, join_texts, locate, word_spans

_COMMAS = ",;:，、；：،"
_SENTENCE_END = re.compile(r"[.!?…。！？؟।]+(?=\W*$)")


@dataclass(frozen=True)
class Substitution:
    """New text for a span of a passage's text."""

    start: int
    end: int
    text: str


@dataclass(frozen=True, slots=True)
class _Placed:
    """A word in a passage. Where its segment has no word times, its times are estimates."""

    text: str
    #: The white space before it.
    gap: str
    start: float
    end: float
    #: The index of its segment in the passage.
    segment: int
    #: The timed word that it was, or that it replaces.
    source: Word | None = None


class Passage:
    """Segments that are read as one text, so that a phrase may run from one into the next."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._segments = segments
        self._by_segment = [_place(segment, index) for index, segment in enumerate(segments)]
        for before, words in itertools.pairwise(filter(None, self._by_segment)):
            if " " in join_texts([before[-1].text[-2:], words[0].text[:2]]):
                words[0] = replace(words[0], gap=" ")
        self._words = list(itertools.chain.from_iterable(self._by_segment))
        self._ends = list(itertools.accumulate(len(each.gap + each.text) for each in self._words))
        self.text = _join(self._words)

    def substituted(self, substitutions: Sequence[Substitution]) -> list[Segment | None]:
        """Each segment after these substitutions, which are in order. One that has lost all its words is None."""
        words = list(self._words)
        kept: list[_Placed] = []
        done = 0
        for first, until, group in self._by_words(substitutions):
            kept += words[done:first]
            done = until
            text = self._rewritten(first, until, group, words[first].text)
            if any(each.text for each in group) or re.search(r"\w", text):
                kept += _share_times(text.strip(), words[first:until])
            else:
                opening = text[: len(text) - (self._ends[until - 1] - group[-1].end)]
                _close_up(kept, words, first, until, opening, text[len(opening) :])
        by_segment: list[list[_Placed]] = [[] for _ in self._segments]
        for word in [*kept, *words[done:]]:
            by_segment[word.segment].append(word)
        return list(self._rebuilt(by_segment))

    def _by_words(self, substitutions: Sequence[Substitution]) -> list[tuple[int, int, list[Substitution]]]:
        """The ranges of words that change, each with its substitutions. One word, such as `a/b`, may have several."""
        groups: list[tuple[int, int, list[Substitution]]] = []
        for each in substitutions:
            first = bisect.bisect_right(self._ends, each.start)
            group: list[Substitution] = []
            if groups and first < groups[-1][1]:
                first, _, group = groups.pop()
            group.append(each)
            groups.append((first, bisect.bisect_left(self._ends, each.end) + 1, group))
        return groups

    def _rewritten(self, first: int, until: int, group: Sequence[Substitution], first_word: str) -> str:
        """`first_word` is as it stands now, when a deletion before it may have given it a quote or a capital."""
        original = self._words[first].text
        at = self._ends[first] - len(original)
        fragments = [first_word[: len(first_word) - len(original)]]
        for each in group:
            fragments += [self.text[at : each.start], each.text]
            at = each.end
        text = "".join([*fragments, self.text[at : self._ends[until - 1]]])
        return text if first_word.endswith(original) else capitalized(text)

    def _rebuilt(self, by_segment: Sequence[Sequence[_Placed]]) -> Iterator[Segment | None]:
        taken_until = 0.0
        for segment, old, new in zip(self._segments, self._by_segment, by_segment, strict=True):
            if new == old:
                yield segment
            elif not new:
                yield None
            else:
                # A phrase that ran over a border may now be all in the first segment, which moves the border.
                start = max(segment.start, min(taken_until, new[0].start))
                taken_until = new[-1].end if new[-1].end > old[-1].end else 0
                times = {"start": start, "end": max(segment.end, taken_until)}
                yield _with_words(segment, new).model_copy(update=times)


def with_text(segment: Segment, text: str) -> Segment:
    """The segment with another text. The words that stay keep their times."""
    retyped = segment.model_copy(update={"text": text})
    return _with_words(retyped, _place(retyped, 0))


def capitalized(text: str) -> str:
    """With a capital first letter, unless its first word has capitals of its own, as `iPhone` has."""
    return re.sub(r"\w+", lambda word: word[0].capitalize() if word[0].islower() else word[0], text, count=1)


def _place(segment: Segment, index: int) -> list[_Placed]:
    text = segment.text.strip()
    timed = [
        _Placed(each.word.strip(), "", each.start, each.end, index, each) for each in segment.words or []
    ]
    if not timed:
        return _share_times(text, [_Placed("", "", segment.start, segment.end, index)])
    spans = locate([each.text for each in timed], text)
    if spans is None:
        spans = word_spans(text)
        timed = list(_retimed([text[first:last] for first, last in spans], timed, segment))
    ends = [0, *(last for _, last in spans)]
    return [
        _Placed(text[first:last], text[end:first], word.start, word.end, index, word.source)
        for word, (first, last), end in zip(timed, spans, ends, strict=False)
    ]


def _retimed(new: Sequence[str], old: Sequence[_Placed], segment: Segment) -> Iterator[_Placed]:
    """Time a segment's new words by the old ones. An inserted word gets the pause where it stands."""

    def bare(word: str) -> str:
        return re.sub(r"\W", "", word.casefold())

    matcher = difflib.SequenceMatcher(None, [bare(each.text) for each in old], list(map(bare, new)))
    for _, first, until, new_first, new_until in matcher.get_opcodes():
        replaced = old[first:until]
        if not replaced:
            start = old[first - 1].end if first else segment.start
            end = old[first].start if first < len(old) else segment.end
            replaced = [_Placed("", "", min(start, end), end, old[0].segment)]
        yield from _share_times(" ".join(new[new_first:new_until]), replaced)


def _share_times(text: str, old: Sequence[_Placed]) -> list[_Placed]:
    """The words of `text` in place of `old`: one for one if they are as many, or else sharing the span by length."""
    spans = word_spans(text)
    if len(spans) != len(old):
        start = old[0].start
        pace = max(0, old[-1].end - start) / (sum(last - first for first, last in spans) or 1)
        lengths = itertools.accumulate(last - first for first, last in spans[:-1])
        edges = [start, *(round(start + pace * length, 3) for length in lengths), max(start, old[-1].end)]
        old = [replace(old[0], start=begins, end=ends) for begins, ends in itertools.pairwise(edges)]
    gaps = [old[0].gap, *(text[before[1] : after[0]] for before, after in itertools.pairwise(spans))]
    return [
        replace(word, text=text[first:last], gap=gap)
        for word, (first, last), gap in zip(old, spans, gaps, strict=False)
    ]


def _close_up(
    kept: list[_Placed], words: list[_Placed], first: int, until: int, opening: str, closing: str
) -> None:
    """Give the punctuation around the deleted `words[first:until]` to their neighbours. Their own comma goes."""
    deleted = words[first]
    ending = _SENTENCE_END.search(closing)
    if opening and closing.strip(_COMMAS):
        opening, closing = "", ending[0] if ending else ""
    closing = closing.lstrip(_COMMAS)
    before = kept[-1] if kept and kept[-1].segment == deleted.segment else None
    if before and closing:
        rest = _SENTENCE_END.sub("", closing) if _SENTENCE_END.search(before.text) else closing
        kept[-1] = replace(before, text=(before.text.rstrip(_COMMAS) or before.text) + rest)
    if until < len(words) and words[until].segment == words[until - 1].segment:
        after = words[until]
        began_sentence = not before or _SENTENCE_END.search(before.text)
        has_capital = deleted.text == capitalized(deleted.text) != deleted.text.lower()
        text = capitalized(after.text) if began_sentence and has_capital else after.text
        gap = deleted.gap if "\n" in deleted.gap or UNSPACED.match(after.text) else after.gap or deleted.gap
        words[until] = replace(after, text=opening + text, gap=gap)


def _with_words(segment: Segment, placed: Sequence[_Placed]) -> Segment:
    words = [_as_word(each, segment.speaker) for each in placed] if segment.words else segment.words
    return segment.model_copy(update={"text": _join(placed).strip(), "words": words})


def _as_word(placed: _Placed, speaker: str | None) -> Word:
    source = placed.source
    if source and (source.word.strip(), source.start, source.end) == (placed.text, placed.start, placed.end):
        return source
    # The model's confidence was in another word, so it is left out.
    return Word(
        word=placed.text, start=placed.start, end=placed.end, speaker=source.speaker if source else speaker
    )


def _join(words: Sequence[_Placed]) -> str:
    return "".join(each.gap + each.text for each in words)
