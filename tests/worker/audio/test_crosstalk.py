"""Stereo with a speaker on each channel, transcribed without `split_channels`."""

import numpy as np
import pytest

from rig import media, talk, words
from rig.units import transcribe, work

(_, QUESTION), (_, ANSWER) = talk.LINES[:2]


def call(path, answer_at, bleed=0.0, lead=0):
    left, right = np.zeros((2, (lead + 11) * media.RATE), np.float32)
    for channel, (voice, text), start in zip((left, right), talk.LINES, (0.2, answer_at), strict=False):
        said = talk.line(voice, text) / 2
        channel[round((lead + start) * media.RATE) :][: len(said)] = said
    return media.save(path, left + bleed * np.roll(right, 60), right + bleed * np.roll(left, 60))


@pytest.mark.parametrize(("bleed", "lead"), [(0, 0), (0.1, 0), (0, 150)])
def test_both_speakers_are_transcribed_once_where_they_talk_at_once(whisper, tmp_path, bleed, lead):
    result = transcribe(whisper, call(tmp_path / "a.wav", 0.8, bleed, lead))
    found, said = words(result.text), words(f"{QUESTION} {ANSWER}".replace("twenty", "20"))
    assert sum(word in found for word in said) >= len(said) - 2
    assert len(found) <= len(said) + 3
    assert {segment.speaker for segment in result.segments} == {None}
    assert result.segments[0].start == pytest.approx(lead + 0.2, abs=0.4)


def test_ordinary_stereo_and_taking_turns_are_read_only_as_a_mix(whisper, tmp_path):
    speech, dice = media.speech(), np.random.default_rng(0)
    rooms = [np.r_[1, dice.normal(size=4000) * np.exp(-np.arange(4000) / 1000) * 0.03] for _ in range(2)]
    spaced = media.save(tmp_path / "a.wav", *(np.convolve(speech, room) / 3 for room in rooms))
    for path in (spaced, call(tmp_path / "b.wav", 5.5, bleed=0.1)):
        assert not work(path).part_for(whisper).decoded.separated
