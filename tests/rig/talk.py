"""Conversations whose speakers are known, made from two Piper voices or from the labelled clips."""

import os
import random
import subprocess
import sys
import tempfile
from contextlib import chdir
from functools import cache

import numpy as np

from rig import ROOT, media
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


def pcm(*runs, rate=media.RATE):
    """16-bit samples. Each run is a text to speak, or seconds of silence."""

    def spoken(text):
        return media.sentence(text) if text in (media.FIRST, media.SECOND) else line(WOMAN, text)

    samples = np.concatenate(
        [spoken(each) if isinstance(each, str) else media.silence(each) for each in runs]
    )
    count = len(samples) * rate // media.RATE
    samples = np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples)
    return (samples.clip(-1, 1) * 32_767).astype("<i2").tobytes()


def run_agent(script, *args, audio):
    """Run one of the rig's voice agents, which have a process of their own since their imports are heavy."""
    command = [sys.executable, "-P", ROOT / "tests/rig" / script, *args]
    env = os.environ | {"OTEL_SDK_DISABLED": "true"}
    return subprocess.check_output(command, input=audio, env=env, timeout=200).decode()


def join(path, turns, gap=0.4):
    """Save `(speaker, samples)` pairs as one recording, and return each turn's start, end and speaker."""
    padded = [np.append(samples, media.silence(gap)) for _, samples in turns]
    media.save(path, np.concatenate(padded))
    ends = np.cumsum([len(each) for each in padded]) / media.RATE - gap
    return [
        (end - len(samples) / media.RATE, end, who) for end, (who, samples) in zip(ends, turns, strict=True)
    ]


def dialogue(path, times=1, gap=0.4):
    return join(path, [(voice, line(voice, text)) for voice, text in LINES] * times, gap)


@cache
def clips(speech):
    """The samples of the labelled clips, by speaker."""
    found = {}
    for row in references(speech / "clips"):
        found.setdefault(row["speaker"], []).append(read(speech / "clips" / row["file"]))
    return found


def conversation_of_clips(path, speech, count, seed):
    """Join three clips of each of `count` speakers. A speaker's first clip is never used, so it can enrol them."""
    rng = random.Random(seed)
    by_speaker = clips(speech)
    turns = []
    for who in rng.sample(sorted(by_speaker), count):
        turns += [(who, samples) for samples in rng.sample(by_speaker[who][1:], 3)]
    rng.shuffle(turns)
    return join(path, turns, gap=0)


def labels(truth, turns):
    """For each true turn, the diarized speaker that overlaps it most."""

    def main_speaker(start, end):
        shared = {}
        for turn in turns:
            overlap = max(0, min(end, turn.end) - max(start, turn.start))
            shared[turn.speaker] = shared.get(turn.speaker, 0) + overlap
        return max(shared, key=shared.get)

    return [main_speaker(start, end) for start, end, _ in truth]
