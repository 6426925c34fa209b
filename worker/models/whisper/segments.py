"""From a window's tokens to segments on the recording's clock."""

from collections.abc import Sequence
from dataclasses import dataclass

from speechfleet.contract.results import Segment
from speechfleet.worker.audio.windows import Window
from speechfleet.worker.models.whisper.vocabulary import SECONDS_PER_TIMESTAMP, Vocabulary

_MIN_SEGMENT_SECONDS = 0.1
_MARGIN_SECONDS = 0.1
#: Speech that runs on past the model's last timestamp counts as untranscribed only if it lasts this long, since
#: timestamps are often a second off.
_UNREAD_RUN_ON_SECONDS = 2.0
#: Speech that starts after the model's last timestamp and a pause counts as untranscribed if it lasts this long.
_UNREAD_AFTER_PAUSE_SECONDS = 0.6


@dataclass(frozen=True)
class RawSegment:
    """Text between two timestamps, as the model gave it. `end` is None if no timestamp closed it."""

    start: float
    end: float | None
    text: str


def read_raw_segments(tokens: Sequence[int], window: Window, vocabulary: Vocabulary) -> list[RawSegment]:
    raw_segments = []
    start = window.start
    text_tokens: list[int] = []
    for token in tokens:
        if token < vocabulary.first_timestamp:
            text_tokens.append(token)
            continue
        time = window.start + (token - vocabulary.first_timestamp) * SECONDS_PER_TIMESTAMP
        raw_segments.append(RawSegment(start, time, vocabulary.decode(text_tokens).strip()))
        start = time
        text_tokens = []
    raw_segments.append(RawSegment(start, None, vocabulary.decode(text_tokens).strip()))
    return [raw for raw in raw_segments if any(character.isalnum() for character in raw.text)]


def unread_speech(raw_segments: Sequence[RawSegment], window: Window) -> Window | None:
    """The rest of the window, if the model stopped before the speech did."""
    read_until = raw_segments[-1].end or window.end
    later = [start for start, _ in window.speech if start > read_until - _MARGIN_SECONDS]
    if window.speech_seconds(read_until, later[0] if later else window.end) >= _UNREAD_RUN_ON_SECONDS:
        return window.split(read_until - 0.3, read_until + 0.3)[1]
    if later and window.speech_seconds(later[0]) >= _UNREAD_AFTER_PAUSE_SECONDS:
        return window.split(max(read_until - 0.3, later[0] - 0.5), later[0])[1]
    return None


def to_segments(
    raw_segments: Sequence[RawSegment], window: Window, until: float | None = None
) -> list[Segment]:
    """Build segments, each trimmed to the speech that it covers, since Whisper's times run on into silence."""
    segments: list[Segment] = []
    speech = window.speech
    until = until or window.end
    for raw in raw_segments:
        start, end = raw.start, min(raw.end or until, until)
        if segments and end - start < _MIN_SEGMENT_SECONDS:
            last = segments.pop()
            segments.append(Segment(start=last.start, end=last.end, text=f"{last.text} {raw.text}"))
            continue
        start = max(window.start, min(start, end - _MIN_SEGMENT_SECONDS))
        covered = [span for span in speech if min(span[1], end) - max(span[0], start) > 2 * _MARGIN_SECONDS]
        if covered:
            start = max(start, covered[0][0] - _MARGIN_SECONDS)
            end = min(end, covered[-1][1] + _MARGIN_SECONDS)
        segments.append(Segment(start=round(start, 3), end=round(end, 3), text=raw.text))
    return segments
