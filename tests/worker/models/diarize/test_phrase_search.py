import numpy as np
import pytest

from speechfleet.worker.audio.samples import FRAME, RATE
from speechfleet.worker.models.diarize.clips import Clips
from speechfleet.worker.models.diarize.phrase_search import find_phrases
from speechfleet.worker.models.diarize.phrases import WINDOW_FRAMES

ACTIVITY_FRAME_SECONDS = 0.02


def mask(spans, count, frame_seconds):
    middles = (np.arange(count) + 0.5) * frame_seconds
    return np.array([any(start < middle < end for start, end in spans) for middle in middles])


def search(*windows, seconds=9.6):
    """Each window is its three talkers' spans, and the VAD's. A sample's value is its time in its window."""
    audio = np.arange(round(seconds * RATE), dtype=np.float32) / RATE
    activity = [[mask(spans, 500, ACTIVITY_FRAME_SECONDS) for spans in talkers] for talkers, _ in windows]
    voiced = [mask(spans, WINDOW_FRAMES, FRAME / RATE) for _, spans in windows]
    return find_phrases(Clips.whole([audio] * len(windows), "cpu"), np.array(activity), np.array(voiced))


def spans_by_phrase(table):
    return [(table.spans[table.span_rows == row] / RATE).tolist() for row in range(len(table.windows))]


@pytest.mark.parametrize(
    ("voiced", "phrases"),
    [
        ([(0, 1.6), (2.4, 4)], [[[0, 2]], [[2, 4]]]),
        ([(0, 1.6), (1.728, 4)], [[[0, 4]]]),
        ([(0, 0.48), (0.8, 4)], [[[0, 4]]]),
        ([(0, 3.2), (3.52, 4)], [[[0, 4]]]),
        ([(0, 0.8), (1.12, 1.6), (2.4, 4)], [[[0, 0.96]], [[0.96, 4]]]),
        ([], [[[0, 4]]]),
    ],
    ids=["pause", "short pause", "little before", "little after", "little since the last cut", "no pitch"],
)
def test_speech_is_split_in_the_middle_of_a_pause_that_has_enough_on_both_sides(voiced, phrases):
    table, _ = search(([[(0, 4)], [], []], voiced))
    assert spans_by_phrase(table) == phrases


def test_phrases_stay_within_their_talker_their_window_and_its_audio():
    everywhere = [(0, 10)]
    table, _ = search(
        ([[], [(5, 5.1)], [(8, 10)]], everywhere),
        ([[], [], []], everywhere),
        ([[(0, 1), (1.1, 2)], [], []], everywhere),
    )
    assert table.windows.tolist() == [0, 2]
    assert table.talkers.tolist() == [2, 0]
    assert spans_by_phrase(table) == [[[8, 9.6]], [[0, 1], [1.1, 2]]]


def test_clip_is_the_purest_audio_that_its_phrase_has_enough_of():
    table, clips = search(([[(0, 4)], [(3, 5)], [(2.4, 2.8)]], [(0.8, 2.4)]))
    assert (table.alone / RATE).tolist() == [2.6, 1, 0]
    assert [(clip[0], clip[-1]) for clip in clips.samples()] == [
        pytest.approx(span, abs=1e-3) for span in [(0.8, 2.4), (4, 5), (2.4, 2.8)]
    ]


def test_windows_without_activity_have_no_phrases():
    table, clips = search(([[], [], []], [(0, 10)]))
    assert len(table.windows) == len(clips) == 0


def test_short_clips_are_looped_and_long_ones_are_left():
    audio = Clips.whole([np.arange(20, dtype=np.float32)], "cpu").audio
    clips = Clips(audio, np.array([[0, 2], [5, 6], [10, 19], [3, 5]]), np.array([0, 0, 1, 2]))
    assert [clip.tolist() for clip in clips.looped(7).samples()] == [
        [0, 1, 5, 0, 1, 5, 0],
        list(range(10, 19)),
        [3, 4, 3, 4, 3, 4, 3],
    ]
