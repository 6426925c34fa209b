"""A turn's transcript as append-only deltas. A word is emitted once two partial transcripts in a row agree on it."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher

from speechfleet.contract.words import join_texts

#: A word with the punctuation and spaces before it. Punctuation after a word is emitted with the next word, since the
#: model may still change it until then. In Thai, Japanese and Chinese, each character counts as a word.
_WORD = re.compile(r"\W*(?:[\u0e00-\u0e7f\u3040-\u9fff](?<=\w)|\w+(?:['’]\w+)*)")
#: The last words of a partial transcript are the likeliest to change, so this many are never emitted from it.
_HELD_BACK_WORDS = 2


class Deltas:
    def __init__(self) -> None:
        #: The concatenation of all deltas so far.
        self.text = ""
        #: The words of the current utterance that have been emitted.
        self._emitted: list[str] = []
        #: The words that followed the emitted ones in the last partial transcript.
        self._unconfirmed: list[str] = []

    def add_partial(self, text: str) -> str:
        """Take a partial transcript of the current utterance, and return the new delta, which may be empty."""
        words = _WORD.findall(text)
        new_words = words[self._count_emitted(words) :]
        agreed = []
        for word, previous in zip(new_words[:-_HELD_BACK_WORDS], self._unconfirmed, strict=False):
            if word != previous:
                break
            agreed.append(word)
        delta = self._emit("".join(agreed))
        self._emitted += agreed
        self._unconfirmed = new_words[len(agreed) :]
        return delta

    def add_final(self, text: str) -> str:
        """Take the current utterance's final transcript, and return what of it has not been emitted yet."""
        words = _WORD.findall(text)
        emitted_characters = sum(map(len, words[: self._count_emitted(words)]))
        delta = self._emit(text[emitted_characters:])
        self._emitted = []
        self._unconfirmed = []
        return delta

    def _emit(self, text: str) -> str:
        has_separator = self._emitted and re.match(r"\W", text)
        if text and not has_separator:
            # `join_texts` decides whether the script needs a space here.
            last_character = self.text[-1:]
            text = join_texts([last_character, text])[len(last_character) :]
        self.text += text
        return text

    def _count_emitted(self, words: Sequence[str]) -> int:
        """How many of a new transcript's first words correspond to the emitted ones, which it may spell differently."""
        count = len(self._emitted)
        old = [_normalised(word) for word in (*self._emitted, *self._unconfirmed)]
        new = [_normalised(word) for word in words]
        edits = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
        for _, old_start, old_end, new_start, new_end in edits:
            if old_start < count <= old_end:
                return new_start + round((new_end - new_start) * (count - old_start) / (old_end - old_start))
        return 0


def _normalised(word: str) -> str:
    return re.sub(r"\W", "", word).casefold()
