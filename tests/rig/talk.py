"""Conversations whose speakers are known: of two Piper voices, or of the labelled clips."""

import random
import tempfile
from contextlib import chdir
from functools import cache

import numpy as np

from rig import media
from rig.units import load, references, source, speak, steady_voices

WOMAN, MAN = "en_US-ljspeech-medium", "en_US-john-medium"
LINES = [
    (WOMAN, "Good morning, I would like to ask about the train to the city."),
    (MAN, "The next train leaves the station in about twenty minutes from now."),
    (WOMAN, "Thank you very much, then I have time to buy a cup of coffee."),
    (MAN, "There is a small shop behind the stairs that opens early every day."),
]


def read(path):
    from speechfleet.worker.audio.decoding.recording import Recording

    return np.concatenate(list(Recording(source(path))))


@cache
def _piper():
    return load(steady_voices(), "piper", voices=[WOMAN, MAN])


@cache
def line(voice, text):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return read(speak(_piper(), text, voice)[0].audio)


def join(path, sounds, gap=0.4):
    """Saves pairs of a speaker and a sound, and gives each one's start, end and speaker."""
    runs = [np.append(sound, media.silence(gap)) for _, sound in sounds]
    media.save(path, np.concatenate(runs))
    ends = np.cumsum([len(run) for run in runs]) / media.RATE - gap
    return [(end - len(sound) / media.RATE, end, who) for end, (who, sound) in zip(ends, sounds, strict=True)]


def dialogue(path, times=1, gap=0.4):
    return join(path, [(voice, line(voice, text)) for voice, text in LINES] * times, gap)


@cache
def clips(speech):
    """Each speaker's sounds."""
    found = {}
    for row in references(speech / "clips"):
        found.setdefault(row["speaker"], []).append(read(speech / "clips" / row["file"]))
    return found


def gathering(path, speech, count, seed):
    """Three clips from each of `count` speakers. It leaves every speaker's first clip out, to enrol them with."""
    dice, every = random.Random(seed), clips(speech)
    sounds = [
        (who, each) for who in dice.sample(sorted(every), count) for each in dice.sample(every[who][1:], 3)
    ]
    dice.shuffle(sounds)
    return join(path, sounds, gap=0)


def labels(truth, turns):
    """For each true turn, the speaker that has most of it."""

    def most(start, end):
        shared = {}
        for turn in turns:
            shared[turn.speaker] = shared.get(turn.speaker, 0) + max(
                0, min(end, turn.end) - max(start, turn.start)
            )
        return max(shared, key=shared.get)

    return [most(start, end) for start, end, _ in truth]
