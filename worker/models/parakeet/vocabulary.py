"""Parakeet's tokens as text."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from tokenizers.decoders import DecodeStream

from speechfleet.contract.kinds import PARAKEET_V3_LANGUAGES
from speechfleet.worker.models.parakeet.checkpoint import Checkpoint
from speechfleet.worker.models.runtime.grouping import indices_by_key

#: The alphabets other than Latin, each with the languages that are written in it.
_ALPHABETS = {"[\u0400-\u04ff]": ("bg", "ru", "uk"), "[\u0370-\u03ff]": ("el",)}


@lru_cache(2**14)
def is_spoken(text: str) -> bool:
    """Whether a token's text is more than spaces and punctuation."""
    return any(map(str.isalnum, text))


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = checkpoint.tokenizer()
        added = self._tokenizer.get_added_tokens_decoder()
        #: The ids of markers such as `<unk>` and `<|nospeech|>`, which give no text. They are told by their angle
        #: brackets, since the tokenizer's added tokens also include digits.
        self._markers = {id for id, token in added.items() if re.fullmatch("<.+>", token.content)}
        #: Each token's text by id, in lower case and with its leading space if it begins a word.
        self.texts = self._texts(checkpoint.shape.vocab_size)
        self.letters = frozenset("".join(self.texts))
        #: The ids of the tokens that have each text.
        self.tokens_by_text = indices_by_key(self.texts)
        #: For each token, whether it goes on with the word before it.
        self.continues_word = np.array([text[:1].isalnum() for text in self.texts])
        self._has_letter = {
            letters: np.array([bool(re.search(letters, text)) for text in self.texts])
            for letters in _ALPHABETS
        }

    def foreign_to(self, language: str | None) -> NDArray[np.bool_] | None:
        """A mask of the tokens in alphabets that a language doesn't use, or None for a language that isn't known.

        Latin letters are allowed in every language, for borrowed words.
        """
        if language not in PARAKEET_V3_LANGUAGES:
            return None
        foreign = [self._has_letter[letters] for letters, own in _ALPHABETS.items() if language not in own]
        return np.asarray(np.any(foreign, axis=0), np.bool_)

    def decode(self, tokens: Sequence[int]) -> list[str]:
        """The text that each token adds."""
        stream = DecodeStream(skip_special_tokens=True)
        return ["" if id in self._markers else (stream.step(self._tokenizer, id) or "") for id in tokens]

    def _texts(self, size: int) -> list[str]:
        # A tokenizer strips a text's leading space, so a token is decoded twice in a row and the second copy is kept.
        once, twice = (self._tokenizer.decode_batch([[id] * count for id in range(size)]) for count in (1, 2))
        found = (both[len(first) :].lower() for first, both in zip(once, twice, strict=True))
        return ["" if id in self._markers else text for id, text in enumerate(found)]

    def languages(self) -> list[str] | None:
        """Infer the model's languages, which a checkpoint doesn't list.

        Parakeet v3 and its fine-tunes have a token for each language, and English models have only ASCII letters.
        """
        if all(self._tokenizer.token_to_id(f"<|{code}|>") is not None for code in PARAKEET_V3_LANGUAGES):
            return PARAKEET_V3_LANGUAGES
        letters = (letter for token in self._tokenizer.get_vocab() for letter in token if letter.isalpha())
        return ["en"] if all(letter.isascii() for letter in letters) else None
