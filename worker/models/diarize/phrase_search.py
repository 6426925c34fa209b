"""Cutting each local speaker's speech into phrases, and choosing the audio to embed for each.

This runs between the two networks, while the device waits, so it handles a whole batch in a few operations. Each local
speaker of each window has a "track", and the tracks are laid end to end on one axis of samples.
"""

import numpy as np

from speechfleet.worker.audio.samples import FRAME, RATE
from speechfleet.worker.models.diarize.clips import Clips
from speechfleet.worker.models.diarize.phrases import WINDOW_SAMPLES, PhraseTable
from speechfleet.worker.models.diarize.ranges import (
    Integers,
    Mask,
    Ranges,
    intersect,
    lengths_of,
    total_lengths,
    true_ranges,
)

_MIN_PHRASE_SECONDS = 0.15
#: A phrase with this much clean speech is embedded without its overlapped speech.
_MIN_ALONE_SECONDS = 0.5
#: The model may miss a change of speaker at a pause, so a local speaker's speech is split at each pause this long.
_MIN_PAUSE_SECONDS = 0.15
#: Speech is split at a pause only if this much of it is left on both sides.
_MIN_SPLIT_SECONDS = 0.6


def find_phrases(windows: Clips, activity: Mask, voiced: Mask) -> tuple[PhraseTable, Clips]:
    """The windows' phrases, and a clip of each to embed.

    `activity` is the segmentation model's, as [windows, talkers, frames]. `voiced` is the VAD's, as [windows, frames].
    """
    _, talker_count, frame_count = activity.shape
    track_starts = np.arange(len(windows) * talker_count) * WINDOW_SAMPLES
    tracks = np.column_stack([track_starts, track_starts + windows.lengths.repeat(talker_count)])
    frame_starts = np.ceil(np.arange(frame_count + 1) * WINDOW_SAMPLES / frame_count).astype(np.intp)
    is_alone = activity.sum(axis=1, dtype=np.uint8, keepdims=True) == 1

    active, _ = intersect(_on_tracks(activity, frame_starts), tracks)
    alone, _ = intersect(_on_tracks(activity & is_alone, frame_starts), tracks)
    speech = _on_tracks(voiced.repeat(talker_count, axis=0), np.arange(voiced.shape[1] + 1) * FRAME)
    clean, _ = intersect(alone, speech)

    # Cut the tracks into sections at pauses. A section with enough activity is a phrase.
    cuts = np.union1d(track_starts, _cuts(intersect(active, speech)[0]))
    sections = np.column_stack([cuts, np.append(cuts[1:], tracks[-1, 1])])
    phrases = sections[_lengths_within(active, sections) >= _MIN_PHRASE_SECONDS * RATE]

    window_rows, talkers = np.divmod(phrases[:, 0] // WINDOW_SAMPLES, talker_count)
    origins = phrases[:, :1] // WINDOW_SAMPLES * WINDOW_SAMPLES
    spans, span_rows = intersect(active, phrases)
    table = PhraseTable(
        window_rows, talkers, _lengths_within(alone, phrases), spans - origins[span_rows], span_rows
    )
    chosen, owners = _audio_to_embed(phrases, active, alone, clean)
    shifts = windows.ranges[window_rows, :1] - origins
    return table, Clips(windows.audio, chosen + shifts[owners], owners)


def _on_tracks(mask: Mask, frame_starts: Integers) -> Ranges:
    """The true ranges of a mask that has a row for each track. `frame_starts` has each frame's first sample."""
    rows = mask.reshape(-1, mask.shape[-1])
    # A false frame after each track keeps a range from running on into the next.
    tracks, frames = np.divmod(true_ranges(np.pad(rows, ((0, 0), (0, 1))).ravel()), len(frame_starts))
    ranges: Ranges = tracks * WINDOW_SAMPLES + frame_starts[frames]
    return ranges


def _lengths_within(ranges: Ranges, sections: Ranges) -> Integers:
    return total_lengths(*intersect(ranges, sections), len(sections))


def _cuts(speech: Ranges) -> Integers:
    """The middles of the pauses at which the tracks' speech is split."""
    tracks = speech[:, 0] // WINDOW_SAMPLES
    # Speech is measured by a running total over all tracks.
    totals = np.append(0, np.cumsum(lengths_of(speech)))
    at_range_end = totals[1:]
    at_track_start = totals[tracks.searchsorted(tracks, "left")]
    at_track_end = totals[tracks.searchsorted(tracks, "right")]
    is_long_pause = speech[1:, 0] - speech[:-1, 1] >= _MIN_PAUSE_SECONDS * RATE
    has_enough_after = (at_track_end - at_range_end)[:-1] >= _MIN_SPLIT_SECONDS * RATE
    cuts = []
    at_last_cut = 0
    for row in np.flatnonzero(is_long_pause & has_enough_after).tolist():
        if at_range_end[row] - max(at_last_cut, at_track_start[row]) >= _MIN_SPLIT_SECONDS * RATE:
            cuts.append((speech[row, 1] + speech[row + 1, 0]) // 2)
            at_last_cut = at_range_end[row]
    return np.array(cuts, np.intp)


def _audio_to_embed(phrases: Ranges, active: Ranges, alone: Ranges, clean: Ranges) -> tuple[Ranges, Integers]:
    """The ranges to embed, and each one's phrase: the purest of the three kinds that the phrase has enough of."""
    has_enough_clean = _lengths_within(clean, phrases) >= _MIN_ALONE_SECONDS * RATE
    has_enough_alone = _lengths_within(alone, phrases) >= _MIN_ALONE_SECONDS * RATE
    chosen = np.concatenate(
        [
            intersect(clean, phrases[has_enough_clean])[0],
            intersect(alone, phrases[has_enough_alone & ~has_enough_clean])[0],
            intersect(active, phrases[~has_enough_alone])[0],
        ]
    )
    return intersect(chosen[chosen[:, 0].argsort()], phrases)
