"""Converting a span of a script to a voice's phonemes."""

import re
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from spellchecker import SpellChecker

from speechfleet.contract.script import Reading
from speechfleet.worker.text.english import say_in_english
from speechfleet.worker.text.heteronyms import with_heteronyms_resolved
from speechfleet.worker.text.letters import pronounceable, tidy
from speechfleet.worker.text.lines import HYPHENATED
from speechfleet.worker.text.localized import say_localized, spell_ordinals
from speechfleet.worker.text.pronunciations import tidy_ipa
from speechfleet.worker.text.say_as import say_as

#: Appended to text that comes before a word given in IPA, and removed after phonemising. Without it, espeak-ng would
#: stress the text's last word as if it ended a clause.
_PLACEHOLDER_WORD = "tempo"


@dataclass(frozen=True)
class Alphabet:
    """The symbols that a voice takes, and how to get them from text. They are phonemes, or for some models letters."""

    #: The voice's locale in lower case, such as `en-us`.
    locale: str
    from_text: Callable[[str], Sequence[str]]
    from_ipa: Callable[[str], Sequence[str]] | None = None
    #: The symbols that the model has, or None if it takes any.
    symbols: Container[str] | None = None

    @property
    def language(self) -> str:
        return self.locale.partition("-")[0]


@dataclass
class Phonemes:
    symbols: list[str] = field(default_factory=list)
    #: The characters and phonemes that the voice can't pronounce, for a warning.
    unknown: str = ""
    skipped_ipa: bool = False


class Phonemizer:
    """Normalises and phonemises text. A unit keeps one, since it caches the word lists that dehyphenation needs."""

    def __init__(self) -> None:
        self._word_lists: dict[str, SpellChecker | tuple[()]] = {}

    def read(
        self, alphabet: Alphabet, text: str, start: int, end: int, readings: Sequence[Reading]
    ) -> Phonemes:
        """The phonemes of `text[start:end]`, with the custom pronunciations in `readings`.

        A reading that crosses `end` is spoken whole, and one that began before `start` is skipped.
        """
        phonemes = Phonemes()
        words = ""
        for written, reading in _split_at_readings(text, start, end, readings):
            if reading and reading.kind == "ipa" and alphabet.from_ipa:
                self._append_text(phonemes, alphabet, words, is_followed=True)
                phonemes.symbols += [*alphabet.from_ipa(tidy_ipa(reading.value, alphabet.language)), " "]
                words = ""
            elif reading and reading.kind == "text":
                words += reading.value
            elif reading and reading.kind != "ipa":
                words += say_as(written, reading.kind, reading.value, alphabet.locale)
            else:
                words += written
                phonemes.skipped_ipa |= reading is not None
        self._append_text(phonemes, alphabet, words)
        return _drop_unknown(phonemes, alphabet)

    def dehyphenate(self, language: str, text: str) -> str:
        """Rejoin words that are hyphenated across lines. The hyphen stays only in a compound such as "well-known"."""
        return HYPHENATED.sub(partial(self._join_halves, language), text)

    def _append_text(
        self, phonemes: Phonemes, alphabet: Alphabet, written: str, *, is_followed: bool = False
    ) -> None:
        language = alphabet.language
        symbols = phonemes.symbols
        text = tidy(spell_ordinals(self.dehyphenate(language, written), language))
        text, unknown = pronounceable(text, language)
        phonemes.unknown += unknown
        if language == "en":
            text = say_in_english(text, day_first=alphabet.locale != "en-us")
        else:
            text = say_localized(text, language)
        # Punctuation after a word that was given in IPA goes directly after its phonemes, before the space.
        if symbols and (punctuation := re.match(r"[.,;:!?]+", text)):
            symbols[-1:] = [punctuation[0][0], " "]
            text = text[punctuation.end() :]
        if not re.search(r"[^\W_]", text):
            return
        if is_followed and text[-1].isalnum():
            said = list(alphabet.from_text(f"{text} {_PLACEHOLDER_WORD}"))
            last = max((at for at, each in enumerate(said[:-1]) if each == " "), default=0)
            said = said[:last] or list(alphabet.from_text(text))
        else:
            said = list(alphabet.from_text(text))
        if language == "en" and alphabet.from_ipa:
            said = with_heteronyms_resolved(text, said, alphabet.from_text)
        if not any(map(str.isalpha, said)):
            phonemes.unknown += text
        symbols += [*said, " "]

    def _join_halves(self, language: str, match: re.Match[str]) -> str:
        first, hyphen, second = match.groups()
        if language not in self._word_lists:
            is_listed = language in SpellChecker.languages()
            self._word_lists[language] = SpellChecker(language) if is_listed else ()
        words = self._word_lists[language]
        is_compound = (
            (first + second).lower() not in words and first.lower() in words and second.lower() in words
        )
        keeps_hyphen = hyphen != "\u00ad" and (is_compound or (second.istitle() and not first.isupper()))
        return f"{first}-{second}" if keeps_hyphen else first + second


def _split_at_readings(
    text: str, start: int, end: int, readings: Sequence[Reading]
) -> Iterator[tuple[str, Reading | None]]:
    for reading in readings:
        if reading.start < end and reading.end > start:
            if reading.start >= start:
                yield text[start : reading.start], None
                yield text[reading.start : reading.end], reading
            start = reading.end
    yield text[start:end], None


def _drop_unknown(phonemes: Phonemes, alphabet: Alphabet) -> Phonemes:
    """Remove the symbols that the model lacks, and any leading, repeated or trailing space."""
    symbols: list[str] = []
    for each in phonemes.symbols:
        if alphabet.symbols is not None and each not in alphabet.symbols:
            if each.isalpha():
                phonemes.unknown += each
        elif each != " " or symbols[-1:] not in ([], [" "]):
            symbols.append(each)
    if not any(map(str.isalnum, symbols)):
        symbols = []
    elif symbols[-1] == " ":
        symbols.pop()
    phonemes.symbols = symbols
    return phonemes
