"""When each cue is on screen, by the timing rules for published subtitles. Times are in milliseconds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

#: Five sixths of a second
MIN_DURATION = 834
MAX_DURATION = 7000
#: Two frames at 24 a second
GAP = 84
#: Twenty characters a second
CHARACTER_TIME = 50
#: Twelve frames. A cue stays through a pause this short, which would show as a flicker.
_LINGER = 500
#: A cue that would be too short may come early by this much, and then delay the next one by this much.
_MAX_LEAD, _MAX_DELAY = 500, 1000


@dataclass(frozen=True)
class Spoken:
    """When a cue's words are said, and how many characters it shows."""

    start: int
    end: int
    characters: int


def reading_time(characters: int) -> int:
    return max(MIN_DURATION, characters * CHARACTER_TIME + 1)


def schedule(cues: Sequence[Spoken], recording_end: int) -> Iterator[tuple[int, int]]:
    """Each cue's start and end. The cues must be in the order of their starts."""
    earliest = 0
    for index, cue in enumerate(cues, start=1):
        is_last = index == len(cues)
        latest = recording_end if is_last else cues[index].start - GAP
        start = max(earliest, min(cue.start, max(latest - MIN_DURATION, cue.start - _MAX_LEAD)))
        if not is_last and latest - cue.end < _LINGER - GAP:
            end = latest
        else:
            end = min(latest, max(cue.end, start + reading_time(cue.characters)))
        end = min(max(end, start + MIN_DURATION), start + MAX_DURATION, latest + _MAX_DELAY)
        # Only lines of a few characters leave no time even for the gap. Keeping it would put every later cue behind.
        is_crowded = end - start < GAP
        end = max(end, start + 1)
        yield start, end
        earliest = end if is_crowded else end + GAP
