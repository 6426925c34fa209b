"""From a stretch of a script to a voice's phonemes."""

import re
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from spellchecker import SpellChecker

from speechfleet.contract.script import Reading
from speechfleet.worker.text.english import say_in_english
from speechfleet.worker.text.letters import pronounceable, tidy
from speechfleet.worker.text.lines import HYPHENATED
from speechfleet.worker.text.localized import say_localized, spell_ordinals
from speechfleet.worker.text.pronunciations import tidy_ipa
from speechfleet.worker.text.say_as import say_as

#: It stands in for IPA that follows, so that the word before isn't stressed as the last of its clause.
_NEXT_WORD = "tempo"


@dataclass(frozen=True)
class Alphabet:
    """What a voice reads: phonemes, or for some models the letters themselves."""

    #: As in `en-us`.
    locale: str
    from_text: Callable[[str], Sequence[str]]
    from_ipa: Callable[[str], Sequence[str]] | None = None
    #: None where the model takes any.
    symbols: Container[str] | None = None

    @property
    def language(self) -> str:
        return self.locale.partition("-")[0]


@dataclass
class Phonemes:
    symbols: list[str] = field(default_factory=list)
    #: The characters and phonemes that the voice lacks.
    unknown: str = ""
    skipped_ipa: bool = False


class Reader:
    """It keeps the word lists that it has needed, so it belongs to a unit."""

    def __init__(self) -> None:
        self._word_lists: dict[str, SpellChecker | tuple[()]] = {}

    def read(
        self, alphabet: Alphabet, text: str, start: int, end: int, readings: Sequence[Reading]
    ) -> Phonemes:
        """A reading is said where it starts."""
        found, words = Phonemes(), ""
        for written, reading in _runs(text, start, end, readings):
            if reading and reading.kind == "ipa" and alphabet.from_ipa:
                self._add(found, alphabet, words, is_followed=True)
                found.symbols += [*alphabet.from_ipa(tidy_ipa(reading.value, alphabet.language)), " "]
                words = ""
            elif reading and reading.kind != "ipa":
                is_given = reading.kind == "text"
                words += (
                    reading.value
                    if is_given
                    else say_as(written, reading.kind, reading.value, alphabet.locale)
                )
            else:
                words += written
                found.skipped_ipa |= reading is not None
        self._add(found, alphabet, words)
        return _known(found, alphabet)

    def rejoin(self, language: str, text: str) -> str:
        """Mend the words that a line's end has broken. The hyphen stays only between two words that don't make one."""
        return HYPHENATED.sub(partial(self._joined, language), text)

    def _add(self, found: Phonemes, alphabet: Alphabet, written: str, *, is_followed: bool = False) -> None:
        language, symbols = alphabet.language, found.symbols
        text = tidy(spell_ordinals(self.rejoin(language, written), language))
        text, unknown = pronounceable(text, language)
        found.unknown += unknown
        is_english, day_first = language == "en", alphabet.locale != "en-us"
        text = say_in_english(text, day_first=day_first) if is_english else say_localized(text, language)
        if symbols and (marks := re.match(r"[.,;:!?]+", text)):
            symbols[-1:], text = [marks[0][0], " "], text[marks.end() :]
        if not re.search(r"[^\W_]", text):
            return
        if is_followed and text[-1].isalnum():
            said = list(alphabet.from_text(f"{text} {_NEXT_WORD}"))
            last = max((at for at, each in enumerate(said[:-1]) if each == " "), default=0)
            said = said[:last] or list(alphabet.from_text(text))
        else:
            said = list(alphabet.from_text(text))
        if not any(map(str.isalpha, said)):
            found.unknown += text
        symbols += [*said, " "]

    def _joined(self, language: str, found: re.Match[str]) -> str:
        first, hyphen, second = found.groups()
        if language not in self._word_lists:
            is_listed = language in SpellChecker.languages()
            self._word_lists[language] = SpellChecker(language) if is_listed else ()
        words = self._word_lists[language]
        is_compound = (
            (first + second).lower() not in words and first.lower() in words and second.lower() in words
        )
        keeps = hyphen != "\u00ad" and (is_compound or (second.istitle() and not first.isupper()))
        return first + "-" * keeps + second


def _runs(
    text: str, start: int, end: int, readings: Sequence[Reading]
) -> Iterator[tuple[str, Reading | None]]:
    for reading in readings:
        if reading.start < end and reading.end > start:
            if reading.start >= start:
                yield text[start : reading.start], None
                yield text[reading.start : reading.end], reading
            start = reading.end
    yield text[start:end], None


def _known(found: Phonemes, alphabet: Alphabet) -> Phonemes:
    symbols: list[str] = []
    for each in found.symbols:
        if alphabet.symbols is not None and each not in alphabet.symbols:
            found.unknown += each * each.isalpha()
        elif each != " " or symbols[-1:] not in ([], [" "]):
            symbols.append(each)
    is_silent = not any(map(str.isalnum, symbols))
    found.symbols = [] if is_silent else symbols[: -1 if symbols[-1] == " " else None]
    return found
