import numpy as np
import pytest

from rig import media, words
from rig.units import transcribe
from speechfleet.worker.audio.thorough_vad import ThoroughVad


@pytest.mark.parametrize("seed", range(3))
def test_speech_under_louder_music_is_found_and_the_music_alone_is_not(whisper, tmp_path, seed):
    sentence = media.sentence(media.FIRST)
    mix = media.chords(14, seed) * sentence.std() * 2
    assert ThoroughVad().probabilities(mix).max() < 0.5
    mix[6 * media.RATE :][: len(sentence)] += sentence
    found = words(transcribe(whisper, media.save(tmp_path / "a.wav", mix / np.abs(mix).max())).text)
    assert sum(word in found for word in words(media.FIRST)) >= 0.75 * len(words(media.FIRST))
