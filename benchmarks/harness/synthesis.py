"""The text that the speech synthesis benchmarks speak, and how they compare the fleet with a peer."""

import statistics
import time
from collections.abc import Callable

from speechfleet.client import Fleet

#: The sentences have no numbers or abbreviations, so that every text normaliser gives the same words.
SENTENCES = [
    "The ferry left the harbour a little after dawn, with the tide against it.",
    "Nobody on deck spoke.",
    "A woman in a green coat counted the gulls, lost her place, and began again from the mast.",
    "Below, the cook was already frying onions for a soup that would not be served until noon.",
    "Would the weather hold?",
    "The captain thought so, though he had been wrong twice that month, and his brother had not let him forget it.",
    "By the time the lighthouse came into view, the children had fallen asleep on the luggage.",
    "It was a long way home, and they were in no hurry.",
]


def compare(measure: str, ours: Callable[[], float], theirs: Callable[[], float], rounds: int) -> None:
    """Print a table row of both medians and the median ratio. The sides alternate, after one round of warm-up."""
    pairs = [(ours(), theirs()) for _ in range(rounds + 1)][1:]
    own, peer = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratio = statistics.median(first / second for first, second in pairs)
    print(f"| {measure} | {own:.0f} | {peer:.0f} | {ratio:.2f} |", flush=True)


def first_audio_ms(fleet: Fleet, text: str, **fields: str) -> float:
    """The time from sending a speech job to the first bytes of its stream."""
    start = time.perf_counter()
    job = fleet.speak(text, **fields)
    next(job.stream())
    seconds = time.perf_counter() - start
    job.result()
    return 1000 * seconds
