import numpy as np

from rig import media
from speechfleet.contract.results import Segment, Word
from speechfleet.worker.audio.windows import Window
from speechfleet.worker.models.whisper.endings import may_run_past_audio, without_invented_ending
from speechfleet.worker.models.whisper.segments import RawSegment

#: Two seconds of sound that is cut off, and then silence.
CUT_OFF = Window(
    10, np.append(media.hiss(2.048), media.silence(0.512)), np.repeat(np.float32([1, 0]), [64, 16])
)


def test_only_speech_that_is_cut_off_or_has_too_much_text_is_checked():
    faded = Window(
        10, CUT_OFF.samples * np.float32(np.geomspace(1, 1e-4, len(CUT_OFF.samples))), CUT_OFF.probabilities
    )
    assert may_run_past_audio([RawSegment(10, 12, "One teaspoon")], CUT_OFF, is_in_last_part=True)
    assert not may_run_past_audio([RawSegment(10, 12, "One teaspoon")], faded, is_in_last_part=True)
    assert may_run_past_audio([RawSegment(10, 12, "One teaspoon" * 6)], faded, is_in_last_part=True)


def test_in_mid_recording_speech_counts_as_cut_off_unless_a_pause_with_room_noise_follows():
    in_a_room = Window(10, CUT_OFF.samples + media.hiss(2.56) / 100, CUT_OFF.probabilities)
    said = [RawSegment(10, 12, "One teaspoon")]
    windows = (CUT_OFF, CUT_OFF.frames(0, 64), in_a_room)
    assert [may_run_past_audio(said, each, is_in_last_part=False) for each in windows] == [True, True, False]
    assert may_run_past_audio(said, in_a_room, is_in_last_part=True)


def test_words_after_the_sound_are_cut_from_the_text_and_the_word_times():
    starts = {"One": 10.1, "teaspoon": 11.4, "of": 12.04, "salt.": 12.3}
    words = [Word(word=word, start=start, end=start + 0.1) for word, start in starts.items()]
    timed = [
        Segment(start=10, end=12.4, text="One teaspoon of salt.", words=words),
        Segment(start=12.4, end=12.5, text="Pepper.", words=[Word(word="Pepper.", start=12.4, end=12.5)]),
    ]
    plain = [each.model_copy(update={"words": []}) for each in timed]
    (kept,), (kept_timed,) = without_invented_ending(plain, timed, CUT_OFF)
    assert kept.text == kept_timed.text == "One teaspoon"
    assert kept_timed.words == words[:2]
