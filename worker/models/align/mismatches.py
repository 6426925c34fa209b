"""Warnings for the places where an aligned text and its recording disagree."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from speechfleet.contract.results import JobWarning, Word

#: Words are judged in groups of this many, since a single word with low confidence may just be a name.
_GROUP_WORDS = 4
#: A group of words whose mean confidence is below this doesn't match the speech.
_MIN_CONFIDENCE = 0.35
#: A word with more confidence than this surely matches the speech.
_HIGH_CONFIDENCE = 0.9
#: Speech is in another language if the mean confidence and the share of high confidences are both below these.
#: Noise also lowers the mean, but leaves some words with high confidence.
_FOREIGN_CONFIDENCE, _FOREIGN_HIGH_SHARE = 0.65, 0.15
#: A gap between two aligned words has speech that the text lacks if this many letters were recognised in it.
_MIN_EXTRA_LETTERS = 15
#: A wrong text can align well to letters scattered in other speech. So a group of words also mismatches if its edit
#: distance from the greedy transcript reaches this count, and this share of its letters.
_MIN_WRONG_LETTERS, _MIN_WRONG_SHARE = 10, 0.6
#: A word is misplaced if the pauses on both its sides are this long, or if it lasts this long for each character.
_MISPLACED_SECONDS = 0.75
_MAX_WARNINGS = 100


def find_mismatches(
    words: Sequence[Word],
    spellings: Sequence[Sequence[int]],
    letter_times: NDArray[np.floating[Any]],
    letters: NDArray[np.uint16],
    language: str,
) -> list[JobWarning]:
    """Warn where the aligned `words` disagree with the greedy CTC transcript, whose tokens are `letters`.

    `spellings` has each word's tokens.
    """
    judged = [word for word, spelling in zip(words, spellings, strict=True) if spelling]
    gaps = np.searchsorted(letter_times, _edges(words, 0))
    found = []
    if judged:
        confidences = np.array([word.confidence for word in judged])
        is_doubtful = _in_mismatched_group(confidences, _wrong_letters(spellings, letters, gaps))
        is_doubtful |= (confidences < _MIN_CONFIDENCE) & _is_misplaced(judged)
        high_share = (confidences > _HIGH_CONFIDENCE).mean()
        is_foreign = confidences.mean() < _FOREIGN_CONFIDENCE and high_share < _FOREIGN_HIGH_SHARE
        if is_foreign or is_doubtful.mean() > 2 / 3:
            message = f"The text doesn't match the recording, or isn't in the language {language!r}."
            return [_warning(words[0].start, words[-1].end, f"{message} The words' times can't be trusted")]
        changes = np.flatnonzero(np.diff(is_doubtful, prepend=False, append=False))
        for first, last in changes.reshape(-1, 2).tolist():
            # A mismatched group includes correct words at its edges, so narrow the warning to the uncertain ones.
            group = judged[first:last]
            uncertain = [word for word in group if (word.confidence or 0) <= _HIGH_CONFIDENCE] or group
            found.append(_warning(uncertain[0].start, uncertain[-1].end, "The text doesn't match the speech"))
    for first, last in gaps.reshape(-1, 2).tolist():
        if last - first >= _MIN_EXTRA_LETTERS:
            message = "There is speech that the text doesn't have"
            found.append(_warning(letter_times[first], letter_times[last - 1], message))
    found.sort(key=lambda each: each.start or 0)
    if len(found) > _MAX_WARNINGS:
        rest = found[_MAX_WARNINGS - 1 :]
        found[-len(rest) :] = [
            _warning(rest[0].start or 0, rest[-1].end or 0, f"There are {len(rest)} more mismatches")
        ]
    return found


def _edges(words: Sequence[Word], origin: float) -> list[float]:
    return [origin, *(time for word in words for time in (word.start, word.end)), np.inf]


def _in_mismatched_group(confidences: NDArray[np.float64], counts: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Whether each word is in a group with low confidence or many wrong letters. `counts` is from `_wrong_letters`."""
    group = np.ones(min(_GROUP_WORDS, len(confidences)))
    is_low = np.convolve(confidences, group / len(group), "valid") < _MIN_CONFIDENCE
    wrong, total = (np.convolve(each, group, "valid") for each in counts)
    is_different = (wrong >= _MIN_WRONG_LETTERS) & (wrong > _MIN_WRONG_SHARE * total)
    return np.convolve(is_low | is_different, group) > 0


def _is_misplaced(words: Sequence[Word]) -> NDArray[np.bool_]:
    """Whether each word lies alone in a long pause, or is stretched over one."""
    edges = np.diff(_edges(words, -np.inf))
    is_alone = np.minimum(edges[:-1:2], edges[2::2]) >= _MISPLACED_SECONDS
    letters = np.array([len(word.word) for word in words])
    is_misplaced: NDArray[np.bool_] = is_alone | (edges[1::2] >= _MISPLACED_SECONDS * np.maximum(2, letters))
    return is_misplaced


def _wrong_letters(
    spellings: Sequence[Sequence[int]], letters: NDArray[np.uint16], gaps: NDArray[np.intp]
) -> NDArray[np.intp]:
    """Each word's edit distance from the greedy transcript, and its length, as [2, words that have tokens]."""
    counts = []
    for spelling, first, last, following in zip(spellings, gaps[1:-1:2], gaps[2::2], gaps[3::2], strict=True):
        # Letters recognised in the gap after a word count as its errors, unless there are so many that the gap gets its
        # own warning of extra speech.
        end = following if following - last < _MIN_EXTRA_LETTERS else last
        if spelling:
            recognized = letters[first:end].tolist()
            counts.append((Levenshtein.distance(spelling, recognized), max(len(spelling), len(recognized))))
    return np.array(counts).T


def _warning(start: float, end: float, message: str) -> JobWarning:
    message = f"{message}, from {start:.2f} s to {end:.2f} s."
    return JobWarning(code="text_mismatch", message=message, start=round(start, 3), end=round(end, 3))
