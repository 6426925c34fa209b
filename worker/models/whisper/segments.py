"""From a window's tokens to segments on the recording's clock."""

from collections.abc import Sequence
from dataclasses import dataclass

from speechfleet.contract.results import Segment
from speechfleet.worker.audio.windows import Window
from speechfleet.worker.models.whisper.vocabulary import SECONDS_PER_TIMESTAMP, Vocabulary

_MIN_SECONDS = 0.1
_MARGIN_SECONDS = 0.1
#: Timestamps are often a second off, so speech that merely runs on past one must be long to count as unread.
_UNREAD_RUN_ON_SECONDS = 2.0
_UNREAD_AFTER_PAUSE_SECONDS = 0.6


@dataclass(frozen=True)
class Phrase:
    """Text between two timestamps, as the model gave it. `end` is None if it never closed."""

    start: float
    end: float | None
    text: str


def read_phrases(tokens: Sequence[int], window: Window, vocabulary: Vocabulary) -> list[Phrase]:
    phrases = []
    start = window.start
    held: list[int] = []
    for token in tokens:
        if token < vocabulary.first_timestamp:
            held.append(token)
            continue
        time = window.start + (token - vocabulary.first_timestamp) * SECONDS_PER_TIMESTAMP
        phrases.append(Phrase(start, time, vocabulary.decode(held).strip()))
        start, held = time, []
    phrases.append(Phrase(start, None, vocabulary.decode(held).strip()))
    return [phrase for phrase in phrases if any(character.isalnum() for character in phrase.text)]


def unread_speech(phrases: Sequence[Phrase], window: Window) -> Window | None:
    """The end of the window, if the model stopped before the speech did."""
    read = phrases[-1].end or window.end
    later = [start for start, _ in window.speech if start > read - _MARGIN_SECONDS]
    if window.speech_seconds(read, later[0] if later else window.end) >= _UNREAD_RUN_ON_SECONDS:
        return window.split(read - 0.3, read + 0.3)[1]
    if later and window.speech_seconds(later[0]) >= _UNREAD_AFTER_PAUSE_SECONDS:
        return window.split(max(read - 0.3, later[0] - 0.5), later[0])[1]
    return None


def to_segments(phrases: Sequence[Phrase], window: Window, until: float | None = None) -> list[Segment]:
    """Whisper's times run on into pauses and past the sound, so each is drawn in to the speech it covers."""
    segments: list[Segment] = []
    speech = window.speech
    until = until or window.end
    for phrase in phrases:
        start, end = phrase.start, min(phrase.end or until, until)
        if segments and end - start < _MIN_SECONDS:
            last = segments.pop()
            segments.append(Segment(start=last.start, end=last.end, text=f"{last.text} {phrase.text}"))
            continue
        start = max(window.start, min(start, end - _MIN_SECONDS))
        if covered := [run for run in speech if min(run[1], end) - max(run[0], start) > 2 * _MARGIN_SECONDS]:
            start = max(start, covered[0][0] - _MARGIN_SECONDS)
            end = min(end, covered[-1][1] + _MARGIN_SECONDS)
        segments.append(Segment(start=round(start, 3), end=round(end, 3), text=phrase.text))
    return segments
