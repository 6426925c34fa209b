"""Counting a transcript's word errors against its reference, after Whisper's text normalisers."""

import itertools
from collections.abc import Callable, Iterable
from functools import cache

import jiwer
from pydantic import BaseModel
from whisper_normalizer.basic import BasicTextNormalizer
from whisper_normalizer.english import EnglishTextNormalizer

from speechfleet.contract.languages import WITHOUT_SPACES
from speechfleet.contract.words import UNSPACED, join_texts

_CONTEXT_WORDS = 3
#: English has a few accents, as in "café". A reference with a greater share of them is taken for another language.
_MAX_ENGLISH_NON_ASCII_SHARE = 0.005
#: A word processor's apostrophes, which the English normaliser would not recognise in contractions.
_APOSTROPHES = str.maketrans("’‘ʼ", "'''")


class Difference(BaseModel):
    """A run of words in which two normalised texts differ. Either side may be empty."""

    #: The reference's last few words before the difference.
    after: str
    reference: str
    transcript: str


class Score(BaseModel):
    #: The reference's words, or its characters in a language without spaces.
    words: int
    substitutions: int
    deletions: int
    insertions: int
    differences: list[Difference]

    @property
    def errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions


def score(reference: str, transcript: str, language: str | None) -> Score:
    """With no `language`, the reference alone decides how both are normalised, so that all units are treated alike."""
    language = language or _language_by_script(reference)
    aligned = jiwer.process_words(normalised(reference, language), normalised(transcript, language))
    (said,), (heard,), (chunks,) = aligned.references, aligned.hypotheses, aligned.alignments
    differences = []
    for is_equal, run in itertools.groupby(chunks, lambda chunk: chunk.type == "equal"):
        if not is_equal:
            wrong = list(run)
            start = wrong[0].ref_start_idx
            difference = Difference(
                after=join_texts(said[max(0, start - _CONTEXT_WORDS) : start]),
                reference=join_texts(said[start : wrong[-1].ref_end_idx]),
                transcript=join_texts(heard[wrong[0].hyp_start_idx : wrong[-1].hyp_end_idx]),
            )
            differences.append(difference)
    return Score(
        words=len(said),
        substitutions=aligned.substitutions,
        deletions=aligned.deletions,
        insertions=aligned.insertions,
        differences=differences,
    )


def error_rate(scores: Iterable[Score]) -> float:
    """All errors over all words, in percent, so that a long recording counts for more than a short one."""
    listed = list(scores)
    return 100 * sum(each.errors for each in listed) / max(1, sum(each.words for each in listed))


def normalised(text: str, language: str | None) -> str:
    """The text's words between single spaces. In a language without spaces, each character is a word."""
    words = _normaliser(language)(text.translate(_APOSTROPHES)).split()
    # The English normaliser leaves the last dot of a closing "...", which would count as a word.
    return " ".join(word for word in words if word.strip("."))


@cache
def _normaliser(language: str | None) -> Callable[[str], str]:
    # Marks are kept, since in Hindi or Thai they are the vowels.
    normalise: Callable[[str], str] = (
        EnglishTextNormalizer()
        if language == "en"
        else BasicTextNormalizer(split_letters=language in WITHOUT_SPACES, preserve_marks=True)
    )
    return normalise


def _language_by_script(reference: str) -> str | None:
    """A language that is normalised as the reference should be. Chinese stands for all that have no spaces."""
    letters = "".join(filter(str.isalpha, reference))
    if 4 * len(UNSPACED.findall(letters)) > len(letters):
        return "zh"
    non_ascii = sum(not letter.isascii() for letter in letters)
    return "en" if non_ascii <= _MAX_ENGLISH_NON_ASCII_SHARE * len(letters) else None
