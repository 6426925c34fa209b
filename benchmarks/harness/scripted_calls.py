"""Calls that are spoken from a script over a telephone line, with the times of their personal data.

The scripts in calls/ were written and labelled by a language model that had not seen the product. Their people and
addresses are invented. A line is `A: ` or `B: ` and an utterance, in which `{kind:words}` marks personal data.
"""

import random
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rig import media, talk
from speechfleet.client import Fleet
from speechfleet.contract.results import Segment, Transcript, Word
from speechfleet.contract.words import locate

_MARK = re.compile(r"\{(\w+):(.*?)}")
_VOICES = [talk.WOMAN, talk.MAN, "en_GB-cori-high"]
_GAP_SECONDS = 0.7


@dataclass(frozen=True)
class Mark:
    kind: str
    text: str
    start: float
    end: float


@dataclass(frozen=True)
class Line:
    #: The utterance without its marked words.
    harmless_text: str
    start: float
    end: float
    marks: list[Mark]


def read_scripts(name: str) -> list[list[str]]:
    text = (Path(__file__).parents[1] / "calls" / f"{name}.txt").read_text(encoding="utf-8")
    return [call.splitlines() for call in text.strip().split("\n\n")]


def record_call(fleet: Fleet, script: list[str], path: Path, rng: random.Random) -> list[Line]:
    """Save the call as 8 kHz mu-law with noise, and return its lines."""
    voices = dict(zip("AB", rng.sample(_VOICES, 2), strict=True))
    utterances = [each[3:] for each in script]
    jobs = [fleet.speak(_MARK.sub(r"\2", each[3:]), voice=voices[each[0]], words=True) for each in script]
    lines, recordings, clock = [], [], 0.0
    for utterance, job in zip(utterances, jobs, strict=True):
        speech = job.result()
        samples = np.append(talk.read(speech.audio), media.silence(_GAP_SECONDS))
        end = clock + len(samples) / media.RATE
        words = [word for segment in speech.segments for word in segment.words]
        marks = _timed_marks(utterance, words, clock)
        lines.append(Line(_MARK.sub("", utterance), clock - _GAP_SECONDS / 2, end - _GAP_SECONDS / 2, marks))
        recordings.append(samples)
        clock = end
    call = np.concatenate(recordings)
    media.save(path, call + media.hiss(clock + 1, 0.003)[: len(call)], codec="pcm_mulaw", rate=8000)
    return lines


def as_transcript(script: list[str]) -> tuple[Transcript, list[Line]]:
    """The call as a recogniser with no errors would write it, with a second for each word."""
    segments, lines, clock = [], [], 0
    for utterance in (each[3:] for each in script):
        text = _MARK.sub(r"\2", utterance)
        words = [Word(word=word, start=at, end=at + 1) for at, word in enumerate(text.split(), clock)]
        end = clock + len(words)
        segments.append(Segment(start=clock, end=end, text=text, words=words))
        lines.append(Line(_MARK.sub("", utterance), clock, end, _timed_marks(utterance, words, 0)))
        clock = end
    return Transcript(text=" ".join(each.text for each in segments), language="en", segments=segments), lines


def _timed_marks(utterance: str, words: list[Word], clock: float) -> list[Mark]:
    spans = locate([each.word for each in words], _MARK.sub(r"\2", utterance))
    marks = []
    for match in _MARK.finditer(utterance):
        first = len(_MARK.sub(r"\2", utterance[: match.start()]))
        last = first + len(match[2])
        own = [word for word, (start, end) in zip(words, spans, strict=True) if start < last and end > first]
        marks.append(Mark(match[1], match[2], clock + own[0].start, clock + own[-1].end))
    return marks
