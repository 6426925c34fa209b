"""The two loads on which Kokoro's rate through the fleet is measured: a job for each sentence, and one book."""

from collections.abc import Sequence
from itertools import cycle, islice

from harness.synthesis import SENTENCES
from speechfleet.client import Fleet
from speechfleet.contract.results import Speech

_VOICE = "af_heart"


def sentences(count: int) -> list[str]:
    return list(islice(cycle(SENTENCES), count))


def speak_each(fleet: Fleet, texts: Sequence[str]) -> list[Speech]:
    jobs = [fleet.speak(text, voice=_VOICE, format="wav") for text in texts]
    return [job.result() for job in jobs]


def speak_book(fleet: Fleet, texts: Sequence[str]) -> list[Speech]:
    return speak_each(fleet, [" ".join(texts)])


LOADS = {"A job a sentence": speak_each, "One book": speak_book}
