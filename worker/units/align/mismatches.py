"""Where an aligned text and its recording disagree."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speechfleet.contract.results import JobWarning, Word

#: This many words in a row, with a mean confidence below this, are not what was said. One may be a name.
_DOUBTFUL_WORDS, _LEAST_CONFIDENCE = 4, 0.35
#: Another language in the same letters gets middling confidences. Noisy speech does too, but has some sure words.
_MIDDLING, _SURE, _FEW_SURE = 0.65, 0.9, 0.15
#: So many letters heard between two words are speech that the text lacks.
_STRAY_LETTERS = 15
_MOST_WARNINGS = 100


def find_mismatches(
    words: Sequence[Word], judged: Sequence[Word], heard: NDArray[np.floating[Any]], language: str
) -> list[JobWarning]:
    """`judged` are the words that the model has letters for, and `heard` the time of each letter that it heard."""
    found = []
    if judged:
        run = np.ones(min(_DOUBTFUL_WORDS, len(judged)))
        confidences = np.array([word.confidence for word in judged])
        is_low = np.convolve(confidences, run / len(run), "valid") < _LEAST_CONFIDENCE
        is_doubtful = np.convolve(is_low, run) > 0
        is_foreign = confidences.mean() < _MIDDLING and (confidences > _SURE).mean() < _FEW_SURE
        if is_foreign or is_doubtful.mean() > 2 / 3:
            message = f"The text doesn't match the recording, or isn't in the language {language!r}."
            return [_warning(words[0].start, words[-1].end, f"{message} The words' times can't be trusted")]
        for first, last in (
            np.flatnonzero(np.diff(is_doubtful, prepend=False, append=False)).reshape(-1, 2).tolist()
        ):
            found.append(
                _warning(judged[first].start, judged[last - 1].end, "The text doesn't match the speech")
            )
    gaps = np.searchsorted(heard, [0, *(time for word in words for time in (word.start, word.end)), np.inf])
    for first, last in gaps.reshape(-1, 2).tolist():
        if last - first >= _STRAY_LETTERS:
            found.append(
                _warning(heard[first], heard[last - 1], "There is speech that the text doesn't have")
            )
    found.sort(key=lambda each: each.start or 0)
    if len(found) > _MOST_WARNINGS:
        rest = found[_MOST_WARNINGS - 1 :]
        found[-len(rest) :] = [
            _warning(rest[0].start or 0, rest[-1].end or 0, f"There are {len(rest)} more mismatches")
        ]
    return found


def _warning(start: float, end: float, message: str) -> JobWarning:
    message = f"{message}, from {start:.2f} s to {end:.2f} s."
    return JobWarning(code="text_mismatch", message=message, start=round(start, 3), end=round(end, 3))
