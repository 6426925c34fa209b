"""Where an aligned text and its recording disagree."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from speechfleet.contract.results import JobWarning, Word

#: This many words in a row, with a mean confidence below this, are not what was said. One may be a name.
_DOUBTFUL_WORDS, _MIN_CONFIDENCE = 4, 0.35
#: Another language in the same letters gets middling confidences. Noisy speech does too, but has some sure words.
_MIDDLING, _SURE, _FEW_SURE = 0.65, 0.9, 0.15
#: So many letters heard between two words are speech that the text lacks.
_STRAY_LETTERS = 15
#: A wrong text can find its letters scattered in other speech. Then so many of all the letters there differ from it.
_MIN_WRONG, _WRONG_SHARE = 10, 0.6
#: For the pauses around a doubtful word, and for each of its characters.
_MISPLACED_SECONDS = 0.75
_MAX_WARNINGS = 100


def find_mismatches(
    words: Sequence[Word],
    spelt: Sequence[Sequence[int]],
    heard: NDArray[np.floating[Any]],
    letters: NDArray[np.uint16],
    language: str,
) -> list[JobWarning]:
    """`spelt` has each word's letters, if the model has any for it. It heard `letters`, at the times `heard`."""
    judged = [word for word, own in zip(words, spelt, strict=True) if own]
    gaps = np.searchsorted(heard, [0, *(time for word in words for time in (word.start, word.end)), np.inf])
    found = []
    if judged:
        run = np.ones(min(_DOUBTFUL_WORDS, len(judged)))
        confidences = np.array([word.confidence for word in judged])
        is_low = np.convolve(confidences, run / len(run), "valid") < _MIN_CONFIDENCE
        wrong, whole = (np.convolve(each, run, "valid") for each in _wrong_letters(spelt, letters, gaps))
        is_unlike = (wrong >= _MIN_WRONG) & (wrong > _WRONG_SHARE * whole)
        is_doubtful = (np.convolve(is_low | is_unlike, run) > 0) | (
            (confidences < _MIN_CONFIDENCE) & _is_misplaced(judged)
        )
        is_foreign = confidences.mean() < _MIDDLING and (confidences > _SURE).mean() < _FEW_SURE
        if is_foreign or is_doubtful.mean() > 2 / 3:
            message = f"The text doesn't match the recording, or isn't in the language {language!r}."
            return [_warning(words[0].start, words[-1].end, f"{message} The words' times can't be trusted")]
        for first, last in (
            np.flatnonzero(np.diff(is_doubtful, prepend=False, append=False)).reshape(-1, 2).tolist()
        ):
            # A run takes in the right words beside it.
            unsure = [word for word in judged[first:last] if (word.confidence or 0) <= _SURE] or judged[
                first:last
            ]
            found.append(_warning(unsure[0].start, unsure[-1].end, "The text doesn't match the speech"))
    for first, last in gaps.reshape(-1, 2).tolist():
        if last - first >= _STRAY_LETTERS:
            found.append(
                _warning(heard[first], heard[last - 1], "There is speech that the text doesn't have")
            )
    found.sort(key=lambda each: each.start or 0)
    if len(found) > _MAX_WARNINGS:
        rest = found[_MAX_WARNINGS - 1 :]
        found[-len(rest) :] = [
            _warning(rest[0].start or 0, rest[-1].end or 0, f"There are {len(rest)} more mismatches")
        ]
    return found


def _is_misplaced(words: Sequence[Word]) -> NDArray[np.bool_]:
    """Whether each word lies alone in a long pause, or is stretched over one."""
    edges = np.diff([-np.inf, *(time for word in words for time in (word.start, word.end)), np.inf])
    is_alone = np.minimum(edges[:-1:2], edges[2::2]) >= _MISPLACED_SECONDS
    letters = np.array([len(word.word) for word in words])
    is_misplaced: NDArray[np.bool_] = is_alone | (edges[1::2] >= _MISPLACED_SECONDS * np.maximum(2, letters))
    return is_misplaced


def _wrong_letters(
    spelt: Sequence[Sequence[int]], letters: NDArray[np.uint16], gaps: NDArray[np.intp]
) -> NDArray[np.intp]:
    """For each word that has letters, how many differ from those heard in and after it, and of how many."""
    counts = []
    for own, first, last, following in zip(spelt, gaps[1:-1:2], gaps[2::2], gaps[3::2], strict=True):
        # More than that is reported as speech that the text lacks.
        said = letters[first : following if following - last < _STRAY_LETTERS else last].tolist()
        counts += [(Levenshtein.distance(own, said), max(len(own), len(said)))] if own else []
    return np.array(counts).T


def _warning(start: float, end: float, message: str) -> JobWarning:
    message = f"{message}, from {start:.2f} s to {end:.2f} s."
    return JobWarning(code="text_mismatch", message=message, start=round(start, 3), end=round(end, 3))
