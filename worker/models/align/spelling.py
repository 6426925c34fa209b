"""From a text's words, as they are written, to a CTC model's letters."""

from collections.abc import Mapping, Sequence

from anyascii import anyascii

from speechfleet.worker.text.english import say_in_english
from speechfleet.worker.text.letters import tidy

#: More of a text's letters than this in a script that the model lacks mean another language.
_MAX_FOREIGN = 0.3


class Speller:
    def __init__(self, vocabulary: Mapping[str, int], silent: Sequence[int], language: str) -> None:
        self._letters = {
            text.lower(): token
            for text, token in vocabulary.items()
            if len(text) == 1 and token not in silent
        }
        self._is_english = language == "en"

    def covers(self, text: str) -> bool:
        """Whether the model has the text's script. An accent that it lacks doesn't count against that."""
        letters = [each for each in tidy(text).lower() if each.isalpha()]
        has_latin = "a" in self._letters
        known = sum(each in self._letters or (has_latin and each < "\u0250") for each in letters)
        return known >= (1 - _MAX_FOREIGN) * len(letters)

    def __call__(self, word: str) -> list[int]:
        """No tokens for a word that it can't tell the sound of."""
        word = tidy(word)
        if self._is_english and not word.strip(".,;:!?\"'()").replace("'", "").isalpha():
            word = say_in_english(word)
        near = (
            each if each in self._letters or not each.isalpha() else anyascii(each).lower()
            for each in word.lower()
        )
        return [self._letters[each] for each in "".join(near).strip("'") if each in self._letters]
