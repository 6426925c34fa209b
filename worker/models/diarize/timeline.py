"""From overlapping windows to turns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.diarize.clustering import assign
from speechfleet.worker.models.diarize.segmentation import Phrase

_FRAME_SECONDS = 0.02
#: A shorter pause is part of its speaker's turn, unless somebody else speaks for most of it.
_PAUSE_SECONDS = 1.3
#: A turn lasts the first many seconds, or the second if it begins under another's. The model makes short overlaps up.
_MIN_SECONDS, _MIN_COVERED_SECONDS = 0.1, 0.35
_MARGIN_SECONDS = 0.2
#: The share of the windows that must hear a speaker. They miss more than they make up.
_QUORUM = 0.3


@dataclass(frozen=True)
class WindowActivity:
    """The speakers' activity in one window."""

    start: float
    end: float
    phrases: list[Phrase]


Span = tuple[float, float, int]


def turns_of(glimpses: Sequence[WindowActivity], speakers: Samples) -> list[Span]:
    """Each with its speaker's number, by their starts."""
    turns: list[Span] = []
    latest: dict[int, int] = {}
    for start, end, speaker in (
        span for run in _overlapping(glimpses) for span in sorted(_vote(run, speakers))
    ):
        if speaker in latest and (pause := start - (last := turns[latest[speaker]])[1]) < _PAUSE_SECONDS:
            taken = sum(
                max(0, min(start, turns[at][1]) - max(last[1], turns[at][0])) for at in latest.values()
            )
            if taken <= max(0, pause) / 2:
                turns[latest[speaker]] = last[0], end, speaker
                continue
        latest[speaker] = len(turns)
        turns.append((start, end, speaker))
    return _widened(list(_long_enough(turns)), glimpses[-1].end)


def _long_enough(turns: list[Span]) -> Iterator[Span]:
    spoken_until = 0.0
    for start, end, speaker in turns:
        if end - start >= (_MIN_COVERED_SECONDS if start < spoken_until else _MIN_SECONDS):
            yield start, end, speaker
            spoken_until = max(spoken_until, end)


def _widened(turns: list[Span], duration: float) -> list[Span]:
    """The model clips soft starts and ends. A turn grows into silence, and never into another's."""
    starts, ends = np.array([turn[:2] for turn in turns]).reshape(-1, 2).T
    spoken_until = np.maximum.accumulate(np.append(-np.inf, ends))[:-1]
    before = np.clip((starts - spoken_until) / 2, 0, _MARGIN_SECONDS)
    following = np.searchsorted(starts, ends - _FRAME_SECONDS / 2)
    is_covered = np.maximum.accumulate(ends)[following - 1] > ends
    after = np.clip((np.append(starts, np.inf)[following] - ends) / 2, 0, _MARGIN_SECONDS) * ~is_covered
    times = np.column_stack([starts - before, ends + after]).clip(0, duration).round(3).tolist()
    return [(start, end, turn[2]) for (start, end), turn in zip(times, turns, strict=True)]


def _overlapping(glimpses: Sequence[WindowActivity]) -> Iterator[list[WindowActivity]]:
    """No window reaches across a seam, so a run is a part at most."""
    run: list[WindowActivity] = []
    for glimpse in glimpses:
        if run and glimpse.start >= run[-1].end - _FRAME_SECONDS:
            yield run
            run = []
        run.append(glimpse)
    if run:
        yield run


def _vote(glimpses: Sequence[WindowActivity], speakers: Samples) -> Iterator[Span]:
    origin = glimpses[0].start

    def frames(start: float, end: float) -> slice:
        return slice(round((start - origin) / _FRAME_SECONDS), round((end - origin) / _FRAME_SECONDS))

    votes = np.zeros((len(speakers), frames(origin, glimpses[-1].end).stop), np.float32)
    voters = np.full(votes.shape[1], 1e-9, np.float32)
    for glimpse in glimpses:
        own, active = frames(glimpse.start, glimpse.end), np.zeros(votes.shape, bool)
        for phrase, speaker in zip(glimpse.phrases, assign(glimpse.phrases, speakers), strict=True):
            for span in phrase.spans:
                active[speaker, frames(*span)] = True
        # The model is surest in the middle, where it hears both sides.
        weights = np.hamming(own.stop - own.start)
        votes[:, own] += active[:, own] * weights
        voters[own] += weights
    count = np.floor(votes.sum(axis=0) / voters + 1 - _QUORUM)
    ranks = np.argsort(np.argsort(-votes, axis=0, kind="stable"), axis=0)
    for speaker, speaks in enumerate(ranks < count):
        for first, last in (
            np.flatnonzero(np.diff(speaks, prepend=False, append=False)).reshape(-1, 2).tolist()
        ):
            yield origin + first * _FRAME_SECONDS, origin + last * _FRAME_SECONDS, speaker
