"""Spelling a text's written words in a CTC model's letter tokens."""

from collections.abc import Mapping, Sequence

from anyascii import anyascii

from speechfleet.worker.text.english import say_in_english
from speechfleet.worker.text.letters import tidy

#: A text is in another language if more than this share of its letters are in a script that the model lacks.
_MAX_FOREIGN_SHARE = 0.3


class Speller:
    def __init__(self, vocabulary: Mapping[str, int], blanks: Sequence[int], language: str) -> None:
        self._letters = {
            text.lower(): token
            for text, token in vocabulary.items()
            if len(text) == 1 and token not in blanks
        }
        self._is_english = language == "en"

    def covers(self, text: str) -> bool:
        """Whether the model has the text's script. Any accented Latin letter counts as Latin."""
        letters = [each for each in tidy(text).lower() if each.isalpha()]
        has_latin = "a" in self._letters
        known = sum(each in self._letters or (has_latin and each < "\u0250") for each in letters)
        return known >= (1 - _MAX_FOREIGN_SHARE) * len(letters)

    def __call__(self, word: str) -> list[int]:
        """The word's tokens, with English numbers spelt out. Empty if the model has no letters for the word."""
        word = tidy(word)
        if self._is_english and not word.strip(".,;:!?\"'()").replace("'", "").isalpha():
            word = say_in_english(word)
        transliterated = (
            each if each in self._letters or not each.isalpha() else anyascii(each).lower()
            for each in word.lower()
        )
        return [self._letters[each] for each in "".join(transliterated).strip("'") if each in self._letters]
