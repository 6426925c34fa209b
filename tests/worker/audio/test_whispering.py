import shutil
import subprocess

import numpy as np
import pytest

from rig import media, words
from rig.units import transcribe
from speechfleet.worker.audio.thorough_vad import ThoroughVad
from speechfleet.worker.audio.vad import SileroVad

SAID = "Please leave the keys under the mat and close the door behind you."


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_whispered_sentence_is_transcribed(whisper, tmp_path):
    subprocess.run(["espeak-ng", "-v", "en-us+whisper", "-s", "150", "-w", "w.wav", SAID], check=True)
    transcribed = words(transcribe(whisper, tmp_path / "w.wav").text)
    assert sum(word in transcribed for word in words(SAID)) >= 10


def noises():
    hiss, times = media.hiss(6), np.arange(6 * media.RATE) / media.RATE
    notes = 220 * 2 ** (np.random.default_rng(0).integers(0, 12, 24) / 12)
    pitch = np.repeat(notes, media.RATE // 4)
    return {
        "silence": media.silence(6),
        "hiss": hiss,
        "waves": hiss * (1 + np.sin(2 * np.pi * 0.4 * times)),
        "knocking": hiss * 4 * np.exp(-20 * (times % 0.3)),
        "melody": sum(np.sin(2 * np.pi * n * pitch * times) / n for n in (1, 2, 3))
        * 0.2
        * np.exp(-6 * (times % 0.25)),
    }


@pytest.mark.parametrize("name", noises())
def test_noise_and_music_are_not_taken_for_whispering(whisper, tmp_path, name):
    samples = np.float32(noises()[name])
    assert np.array_equal(ThoroughVad().probabilities(samples), SileroVad().probabilities(samples))
    assert transcribe(whisper, media.save(tmp_path / "a.wav", samples)).text == ""
