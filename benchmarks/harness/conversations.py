"""Seeded conversations that are mixed from read speech, with overlaps, short turns, rooms and telephone lines."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
from scipy import signal

from harness.corpus import RATE, read_samples
from rig.units import references
from speechfleet.worker.audio.samples import FRAME
from speechfleet.worker.audio.vad import SileroVad

Half = Literal["tuning", "held-out"]
#: Each turn's start, end and speaker.
Turns = list[tuple[float, float, str]]

HALVES: tuple[Half, ...] = ("tuning", "held-out")
SETTINGS = ("headsets", "room", "telephone")
#: The lengths that the conversations of each setting cycle through.
_SECONDS = (30, 30, 30, 30, 90)
#: A clip is cut into phrases at each pause this long, so that a true turn has no longer silence in it.
_PAUSE_SECONDS = 0.3
#: The probabilities that the next turn starts before the last has ended, and that a listener interjects during a turn.
_INTERRUPTION_PROBABILITY = 0.3
_INTERJECTION_PROBABILITY = 0.35
_FADE = np.linspace(0, 1, RATE // 100)


@dataclass(frozen=True)
class Conversation:
    setting: str
    samples: np.ndarray
    turns: Turns


def conversations(speech: Path, half: Half, count: int) -> Iterator[Conversation]:
    """The first `count` conversations of a half. The two halves share no speaker."""
    index = HALVES.index(half)
    phrases = _phrases(speech)
    names = sorted(phrases)[index::2]
    for number in range(count):
        rng = np.random.default_rng([index, number])
        setting = SETTINGS[number % len(SETTINGS)]
        speakers = rng.choice(names, 2 if setting == "telephone" else rng.integers(2, 5), replace=False)
        seconds = _SECONDS[number % len(_SECONDS)]
        tracks, turns = _take_turns({str(who): phrases[who] for who in speakers}, seconds, rng)
        yield Conversation(setting, _mix(tracks, setting, rng), turns)


@cache
def _phrases(speech: Path) -> dict[str, list[np.ndarray]]:
    """Each speaker's speech between pauses, at one level."""
    vad = SileroVad()
    found: dict[str, list[np.ndarray]] = {}
    for folder in (speech / "clips", speech / "chapters"):
        for row in references(folder):
            samples = read_samples(folder / row["file"])
            voiced = np.flatnonzero(vad.probabilities(samples) > 0.5)
            pauses = np.flatnonzero(np.diff(voiced) * FRAME > _PAUSE_SECONDS * RATE)
            for frames in np.split(voiced, pauses + 1):
                phrase = samples[max(0, frames[0] - 1) * FRAME : (frames[-1] + 1) * FRAME]
                if len(phrase) > RATE / 2:
                    found.setdefault(row["speaker"], []).append(phrase * 0.05 / samples.std())
    return found


def _take_turns(
    phrases: dict[str, list[np.ndarray]], seconds: int, rng: np.random.Generator
) -> tuple[list[np.ndarray], Turns]:
    """A track for each speaker, and the true turns. Some speakers hold the floor, and some hardly speak."""
    tracks = {who: np.zeros(seconds * RATE) for who in phrases}
    places = {who: rng.integers(len(own)) for who, own in phrases.items()}
    shares = dict(zip(phrases, rng.dirichlet(np.ones(len(phrases))) + 0.02, strict=True))
    free_at = dict.fromkeys(phrases, 0.0)
    turns: Turns = []

    def say(who: str, start: float, max_seconds: float) -> float:
        places[who] += 1
        phrase = _shorten(phrases[who][places[who] % len(phrases[who])], max_seconds)
        start = max(start, free_at[who])
        target = tracks[who][round(start * RATE) :][: len(phrase)]
        target += phrase[: len(target)] * 10 ** (rng.normal(0, 2) / 20)
        free_at[who] = start + len(phrase) / RATE
        if len(target):
            turns.append((start, min(free_at[who], seconds), who))
        return free_at[who]

    def other_than(who: str | None) -> str:
        others = [each for each in phrases if each != who]
        weights = np.array([shares[each] for each in others])
        return str(rng.choice(others, p=weights / weights.sum()))

    start, who = rng.uniform(0, 1), other_than(None)
    while start < seconds:
        until = start + max(0.4, rng.lognormal(np.log(6 * shares[who]), 0.7))
        end = say(who, start, until - start)
        while until - end > 0.8:
            end = say(who, end + rng.uniform(0.1, 0.45), until - end)
        if end - start > 2 and rng.random() < _INTERJECTION_PROBABILITY:
            listener = str(rng.choice([each for each in phrases if each != who]))
            say(listener, rng.uniform(start + 0.5, end - 1), rng.uniform(0.4, 1.2))
        if rng.random() < _INTERRUPTION_PROBABILITY:
            start = end - min(rng.exponential(0.8), (end - start) / 2)
        else:
            start = end + rng.exponential(0.6)
        who = other_than(who)
    return list(tracks.values()), _bridge_pauses(turns)


def _shorten(phrase: np.ndarray, max_seconds: float) -> np.ndarray:
    """Cut a phrase at its quietest moment near `max_seconds`, which is likely to lie between two words."""
    limit = round(max_seconds * RATE)
    if len(phrase) > limit:
        first = max(limit * 3 // 4, limit - RATE // 2)
        power = np.convolve(phrase[first:limit] ** 2, np.ones(2 * len(_FADE)), "valid")
        phrase = phrase[: first + power.argmin() + len(_FADE)]
    return phrase * np.concatenate([_FADE, np.ones(len(phrase) - 2 * len(_FADE)), _FADE[::-1]])


def _bridge_pauses(turns: Turns) -> Turns:
    """Join a speaker's turns across pauses of under half a second, as an annotator would."""
    joined: Turns = []
    for start, end, who in sorted(turns, key=lambda turn: (turn[2], turn[0])):
        if joined and joined[-1][2] == who and start - joined[-1][1] < 0.5:
            start = joined.pop()[0]
        joined.append((start, end, who))
    return sorted(joined)


def _mix(tracks: list[np.ndarray], setting: str, rng: np.random.Generator) -> np.ndarray:
    if setting == "room":
        decay_seconds = rng.uniform(0.25, 0.7)
        tracks = [_reverberate(track, decay_seconds, rng) for track in tracks]
    mixed = sum(track * 10 ** (rng.uniform(-4, 4) / 20) for track in tracks)
    # A room's noise is mostly low frequencies.
    noise = signal.lfilter([1], [1, -0.9], rng.normal(size=len(mixed)))
    snr_decibels = rng.uniform(25, 40) if setting == "headsets" else rng.uniform(12, 25)
    mixed += noise * mixed.std() / noise.std() * 10 ** (-snr_decibels / 20)
    if setting == "telephone":
        mixed = _telephone(mixed)
    return (0.5 * mixed / np.abs(mixed).max()).astype(np.float32)


def _reverberate(track: np.ndarray, decay_seconds: float, rng: np.random.Generator) -> np.ndarray:
    """Add echoes that fall by 60 dB in `decay_seconds`, at a level that stands for the speaker's distance."""
    times = np.linspace(0, 1, round(decay_seconds * RATE))
    response = rng.normal(size=len(times)) * 1000**-times
    response *= 10 ** (-rng.uniform(0, 10) / 20) / np.linalg.norm(response)
    response[0] = 1
    return signal.fftconvolve(track, response)[: len(track)]


def _telephone(samples: np.ndarray) -> np.ndarray:
    """Pass audio through a line of 300 to 3,400 Hz, sampled at 8 kHz in 8 bits of mu-law."""
    band = signal.butter(4, (300, 3400), "bandpass", fs=RATE, output="sos")
    narrow = signal.resample_poly(signal.sosfilt(band, samples), 1, 2)
    levels = np.round(127 * np.log1p(255 * np.abs(narrow) / np.abs(narrow).max()) / np.log(256))
    return signal.resample_poly(np.sign(narrow) * (256 ** (levels / 127) - 1) / 255, 2, 1)
