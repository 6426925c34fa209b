"""Removing the words that Whisper makes up after the audio has ended, as when it finishes a cut-off sentence."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from speechfleet.contract.results import Segment
from speechfleet.contract.words import word_spans
from speechfleet.worker.audio.samples import RATE, loudness
from speechfleet.worker.audio.windows import FRAME_SECONDS, Window
from speechfleet.worker.models.whisper.segments import RawSegment

#: The sound ends with the last frame that reaches this fraction of the window's speech level.
_AUDIBLE_FRACTION = 0.02
#: Speech that ends by itself fades. If it reaches this fraction of its level in its last frames, it was cut off.
_CUT_OFF_FRACTION, _CUT_OFF_FRAMES = 0.1, 3
_MIN_PAUSE_SECONDS = 0.06
#: A frame is digital silence if it is quieter than half a step of 16-bit audio.
_DIGITAL_SILENCE = 2**-16
#: Hardly anybody speaks faster than this.
_MAX_CHARACTERS_PER_SECOND = 24
#: The VAD may end speech this much too early.
_VAD_MARGIN_SECONDS = 0.2
#: A word that starts this near the sound's end has no sound of its own.
_MIN_WORD_SECONDS = 0.07


def may_run_past_audio(raw_segments: Sequence[RawSegment], window: Window, *, is_in_last_part: bool) -> bool:
    """A cheap test. The exact one needs word times, and so runs only where this returns True."""
    if not (raw_segments and window.speech):
        return False
    last = raw_segments[-1]
    if len(last.text) > _MAX_CHARACTERS_PER_SECOND * window.speech_seconds(last.start):
        return True
    if not is_in_last_part and _ends_in_pause(window):
        return False
    levels = _levels_while_audible(window)
    return bool(levels[-_CUT_OFF_FRAMES:].max(initial=0) > _CUT_OFF_FRACTION)


def without_invented_ending(
    segments: Sequence[Segment], timed: Sequence[Segment], window: Window
) -> tuple[list[Segment], list[Segment]]:
    """Cut the same words from `segments` and from `timed`, which is the same segments with word times."""
    audible_end = window.start + len(_levels_while_audible(window)) * FRAME_SECONDS
    end = min(audible_end, window.speech[-1][1] + _VAD_MARGIN_SECONDS)
    kept, kept_timed = [], []
    for segment, with_words in zip(segments, timed, strict=True):
        words = [word for word in with_words.words or () if word.start < end - _MIN_WORD_SECONDS]
        if not words:
            break
        _, text_end = word_spans(segment.text)[len(words) - 1]
        text = segment.text[:text_end]
        kept.append(segment.model_copy(update={"text": text}))
        kept_timed.append(with_words.model_copy(update={"text": text, "words": words, "end": words[-1].end}))
    return kept, kept_timed


def _ends_in_pause(window: Window) -> bool:
    """Whether the room goes on after the speech. Where audio is cut, speech runs to the end or digital silence follows.

    Many words end as abruptly as a cut does, so without this test half of a long recording's windows would be timed.
    """
    pause = window.samples[round((window.speech[-1][1] - window.start) * RATE) :]
    return len(pause) >= _MIN_PAUSE_SECONDS * RATE and bool(loudness(pause).min() > _DIGITAL_SILENCE)


def _levels_while_audible(window: Window) -> NDArray[np.float64]:
    """Each frame's loudness as a fraction of the speech level, up to the sound's end."""
    levels = loudness(window.samples)
    if not levels.any():
        return levels[:0]
    levels /= np.quantile(levels[levels > 0], 0.9)
    return levels[: np.flatnonzero(levels > _AUDIBLE_FRACTION)[-1] + 1]
