"""A turn's text as deltas, none of which is ever taken back. A word is given out once two partial texts agree on it."""

import itertools
import re
from collections.abc import Sequence
from difflib import SequenceMatcher

from speechfleet.contract.words import join_texts

#: A word with the marks and spaces before it. The marks after it wait for the next word, which decides them.
#: In Thai, Japanese and Chinese, each character counts as one.
_WORD = re.compile(r"\W*(?:[\u0e00-\u0e7f\u3040-\u9fff](?<=\w)|\w+(?:['’]\w+)*)")
#: The last words of a partial text are the likeliest to change.
_HELD_WORDS = 2


class Deltas:
    def __init__(self) -> None:
        #: All the deltas so far.
        self.text = ""
        #: Of the open utterance: the words that are given out, and those that followed them in its last partial text.
        self._given: list[str] = []
        self._doubted: list[str] = []

    def after_partial(self, text: str) -> str:
        words = _WORD.findall(text)
        rest = words[self._end_in(words) :]
        pairs = zip(rest[:-_HELD_WORDS], self._doubted, strict=False)
        agreed = [word for word, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
        delta = self._give("".join(agreed))
        self._given, self._doubted = self._given + agreed, rest[len(agreed) :]
        return delta

    def after_final(self, text: str) -> str:
        words = _WORD.findall(text)
        delta = self._give(text[sum(map(len, words[: self._end_in(words)])) :])
        self._given, self._doubted = [], []
        return delta

    def _give(self, text: str) -> str:
        if text and not (self._given and re.match(r"\W", text)):
            text = join_texts([self.text[-1:], text])[len(self.text[-1:]) :]
        self.text += text
        return text

    def _end_in(self, words: Sequence[str]) -> int:
        """How many of these words stand for the given ones, which a later text may spell otherwise."""
        count, known = len(self._given), [*self._given, *self._doubted]
        edits = SequenceMatcher(
            None, list(map(_key, known)), list(map(_key, words)), autojunk=False
        ).get_opcodes()
        for _, first, last, start, end in edits:
            if first < count <= last:
                return start + round((end - start) * (count - first) / (last - first))
        return 0


def _key(word: str) -> str:
    return re.sub(r"\W", "", word).casefold()
