"""Combining overlapping windows into speakers' turns, by a vote in each frame."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.diarize.clustering import assign
from speechfleet.worker.models.diarize.phrases import SpeakerPhrase
from speechfleet.worker.models.diarize.ranges import true_ranges

_FRAME_SECONDS = 0.02
#: A shorter pause is part of its speaker's turn, unless somebody else speaks for most of it.
_MAX_PAUSE_SECONDS = 1.3
_MIN_TURN_SECONDS = 0.1
#: A turn that starts during another must last this long, since the segmentation model invents short overlaps.
_MIN_OVERLAPPED_TURN_SECONDS = 0.35
#: How far a turn is extended into the silence on each side.
_MARGIN_SECONDS = 0.2
#: A frame's number of speakers is the mean over the windows that cover it, rounded up from this fraction. It is below
#: a half because the model misses speakers more often than it invents them.
_QUORUM = 0.3


@dataclass(frozen=True)
class WindowActivity:
    """The speakers' activity in one window."""

    start: float
    end: float
    phrases: list[SpeakerPhrase]


#: A start and an end in seconds, and a speaker's index.
SpeakerSpan = tuple[float, float, int]


def find_turns(windows: Sequence[WindowActivity], speakers: Samples) -> list[SpeakerSpan]:
    """The recording's turns in order of their starts, given each speaker's centroid."""
    turns: list[SpeakerSpan] = []
    latest: dict[int, int] = {}
    spans = (span for group in _overlapping_groups(windows) for span in sorted(_vote(group, speakers)))
    for start, end, speaker in spans:
        if speaker in latest:
            last_start, last_end, _ = turns[latest[speaker]]
            pause = start - last_end
            taken = sum(
                max(0, min(start, turns[at][1]) - max(last_end, turns[at][0])) for at in latest.values()
            )
            if pause < _MAX_PAUSE_SECONDS and taken <= max(0, pause) / 2:
                turns[latest[speaker]] = last_start, end, speaker
                continue
        latest[speaker] = len(turns)
        turns.append((start, end, speaker))
    return _widened(list(_long_enough(turns)), windows[-1].end)


def _long_enough(turns: list[SpeakerSpan]) -> Iterator[SpeakerSpan]:
    spoken_until = 0.0
    for start, end, speaker in turns:
        if end - start >= (_MIN_OVERLAPPED_TURN_SECONDS if start < spoken_until else _MIN_TURN_SECONDS):
            yield start, end, speaker
            spoken_until = max(spoken_until, end)


def _widened(turns: list[SpeakerSpan], duration: float) -> list[SpeakerSpan]:
    """Extend turns into silence but never into each other, since the segmentation model clips soft starts and ends."""
    starts, ends = np.array([turn[:2] for turn in turns]).reshape(-1, 2).T
    spoken_until = np.maximum.accumulate(np.append(-np.inf, ends))[:-1]
    before = np.clip((starts - spoken_until) / 2, 0, _MARGIN_SECONDS)
    following = np.searchsorted(starts, ends - _FRAME_SECONDS / 2)
    is_covered = np.maximum.accumulate(ends)[following - 1] > ends
    after = np.clip((np.append(starts, np.inf)[following] - ends) / 2, 0, _MARGIN_SECONDS) * ~is_covered
    times = np.column_stack([starts - before, ends + after]).clip(0, duration).round(3).tolist()
    return [(start, end, turn[2]) for (start, end), turn in zip(times, turns, strict=True)]


def _overlapping_groups(windows: Sequence[WindowActivity]) -> Iterator[list[WindowActivity]]:
    """Group the windows that overlap. No window crosses a seam, so a group is at most one part long."""
    group: list[WindowActivity] = []
    for window in windows:
        if group and window.start >= group[-1].end - _FRAME_SECONDS:
            yield group
            group = []
        group.append(window)
    if group:
        yield group


def _vote(windows: Sequence[WindowActivity], speakers: Samples) -> Iterator[SpeakerSpan]:
    origin = windows[0].start

    def frames(start: float, end: float) -> slice:
        return slice(round((start - origin) / _FRAME_SECONDS), round((end - origin) / _FRAME_SECONDS))

    votes = np.zeros((len(speakers), frames(origin, windows[-1].end).stop), np.float32)
    voters = np.full(votes.shape[1], 1e-9, np.float32)
    for window in windows:
        covered = frames(window.start, window.end)
        active = np.zeros(votes.shape, bool)
        for phrase, speaker in zip(window.phrases, assign(window.phrases, speakers), strict=True):
            for span in phrase.spans:
                active[speaker, frames(*span)] = True
        # The model is most accurate in the middle of a window, where it has context on both sides.
        weights = np.hamming(covered.stop - covered.start)
        votes[:, covered] += active[:, covered] * weights
        voters[covered] += weights
    count = np.floor(votes.sum(axis=0) / voters + 1 - _QUORUM)
    ranks = np.argsort(np.argsort(-votes, axis=0, kind="stable"), axis=0)
    for speaker, speaks in enumerate(ranks < count):
        for first, last in true_ranges(speaks).tolist():
            yield origin + first * _FRAME_SECONDS, origin + last * _FRAME_SECONDS, speaker
