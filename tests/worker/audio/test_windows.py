import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from speechfleet.worker.audio.samples import FRAME
from speechfleet.worker.audio.windows import FRAME_SECONDS, cut_windows


def cut(probabilities, block=256, seconds=20):
    probabilities = np.float32(probabilities)
    samples = np.arange(len(probabilities) * FRAME, dtype=np.float32)
    blocks = [
        (samples[start * FRAME : (start + block) * FRAME], probabilities[start : start + block])
        for start in range(0, len(probabilities), block)
    ]
    return list(cut_windows(blocks, seconds))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.tuples(st.integers(0, 400), st.integers(8, 900)), max_size=8), st.integers(50, 400))
def test_all_speech_is_in_exactly_one_window_at_its_true_time(runs, block):
    probabilities = [probability for pause, length in runs for probability in [0.0] * pause + [0.9] * length]
    covered = np.zeros(len(probabilities), int)
    for window in cut(probabilities, block):
        first = round(window.start / FRAME_SECONDS)
        assert window.seconds <= 20
        assert window.samples[:1].tolist() in ([], [first * FRAME])
        covered[first : first + len(window.probabilities)] += 1
    assert covered.max(initial=0) <= 1
    assert covered[np.array(probabilities) > 0].all()


def test_cut_falls_in_the_longest_pause():
    first, second = cut([0.9] * 350 + [0] * 4 + [0.9] * 100 + [0] * 20 + [0.9] * 400)
    assert 454 < first.end / FRAME_SECONDS <= second.start / FRAME_SECONDS < 474
