import numpy as np
import pytest

from rig import media
from speechfleet.gateway.utterances import Utterances


def cut(*runs, size=3_201):
    sound, cutter = (np.concatenate(runs) * 32_767).astype("<i2").tobytes(), Utterances(media.RATE)
    found = [each for at in range(0, len(sound), size) for each in cutter.add(sound[at : at + size])]
    return sound, [*found, *cutter.flush()]


def syllables(seconds, level=0.2):
    return media.hiss(seconds, level) * (np.arange(round(seconds * media.RATE)) % 4_000 < 3_000)


@pytest.mark.parametrize(("noise", "level"), [(0, 0.2), (0.01, 0.2), (0, 0.003)])
def test_pause_ends_an_utterance_whose_text_was_asked_for_at_its_start(noise, level):
    clean = np.concatenate([media.silence(3), syllables(2, level), media.silence(2), syllables(1, level)])
    _, found = cut(clean + media.hiss(8, noise))
    first, second = (each for each in found if each.is_final)
    assert [first.start, first.end, second.end] == pytest.approx([2, 4.94, 7.94], abs=0.05)
    ahead = found[found.index(first) - 1]
    assert (ahead.is_settled, ahead.start, ahead.end, found[0].is_final) == (
        True,
        first.start,
        first.end,
        False,
    )


def test_speech_with_no_pause_is_cut_short_and_none_is_lost():
    sound, found = cut(syllables(40))
    finals = [each.sound for each in found if each.is_final]
    assert (b"".join(finals), max(map(len, finals)) <= 15 * 32_000) == (sound, True)


def test_silence_steady_noise_and_a_click_are_no_speech():
    assert cut(media.silence(3), media.hiss(0.02, 0.2), media.silence(3))[1] == cut(media.hiss(9))[1] == []


def test_knock_does_not_drown_the_quiet_speech_after_it():
    _, found = cut(media.silence(1), media.hiss(0.04, 0.3), media.silence(0.7), syllables(2, 0.005))
    assert [each.end for each in found if each.is_final] == [pytest.approx(3.68, abs=0.05)]
