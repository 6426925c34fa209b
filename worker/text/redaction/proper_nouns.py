"""Finding the words that may be names, going by their capitals."""

from collections.abc import Sequence
from functools import cache

from spellchecker import SpellChecker

from speechfleet.contract.words import Span
from speechfleet.worker.text.redaction.tokens import FILLERS, MONTHS, TextToken, word_set

#: An English word is common from this count in the spelling checker's corpus on. Few names reach it.
_MIN_COMMON_COUNT = 10_000
#: German gives every noun a capital.
_CAPITALISES_NOUNS = ("de", "lb")
_TENS = word_set("thirty forty fifty sixty seventy eighty ninety")
#: English gives these a capital, though they name nobody.
_ALWAYS_CAPITALISED = MONTHS | word_set("i monday tuesday wednesday thursday friday saturday sunday")


def is_common(word: str) -> bool:
    """Whether a word in lower case is everyday English."""
    stem = word.partition("'")[0]
    is_number = stem.endswith("teen") or stem in _TENS
    return is_number or stem in FILLERS or word.endswith("n't") or _english()[stem] >= _MIN_COMMON_COUNT


def is_proper_noun(tokens: Sequence[TextToken], at: int, language: str | None) -> bool:
    """A sentence's first word always has a capital, so it counts only in English, and only if it is uncommon."""
    token = tokens[at]
    if not token.written[0].isupper() or token.word.partition("'")[0] in _ALWAYS_CAPITALISED:
        return False
    if at == 0 or token.starts_sentence:
        return language in ("en", None) and not is_common(token.word)
    return language not in _CAPITALISES_NOUNS


def find_proper_nouns(text: str, tokens: Sequence[TextToken], language: str | None) -> list[Span]:
    """The span of each run of proper nouns."""
    runs: list[Span] = []
    for at, token in enumerate(tokens):
        # A word in capitals is an abbreviation, or comes from a recogniser that writes nothing else.
        if is_proper_noun(tokens, at, language) and not token.written.isupper():
            is_continued = runs and text[runs[-1][1] : token.start] in (" ", "-")
            end = token.end - 2 if token.word.endswith("'s") else token.end
            runs.append((runs.pop()[0] if is_continued else token.start, end))
    return runs


@cache
def _english() -> SpellChecker:
    return SpellChecker("en")
