"""Finding the words that a job or a unit says in its own way, and IPA as the voices take it."""

import re
import unicodedata
from collections.abc import Iterator, Mapping

from speechfleet.contract.script import Reading

_VOWELS = "aeiouyæøœɐɑɒɔəɚɛɜɝɨɪɯʉʊʌʏɤɘɵɞɶᵻ"
_LOOKALIKES = str.maketrans({"g": "ɡ", "'": "ˈ", ":": "ː", "ʤ": "dʒ", "ʧ": "tʃ", "ɫ": "l", "ɝ": "ɜː"})


class Lexicon:
    """A word matches in any case, unless it is in capitals, as "US" is. One in the text's own case goes first."""

    def __init__(self, unit: Mapping[str, str], job: Mapping[str, str]) -> None:
        replaced = {word.casefold() for word in job}
        entries = {word: said for word, said in unit.items() if word.casefold() not in replaced} | dict(job)
        self._exact = {_plain(word): said for word, said in entries.items()}
        self._folded = {word.casefold(): said for word, said in self._exact.items() if not word.isupper()}
        patterns = (_pattern(word) for word in sorted(self._exact, key=len, reverse=True))
        self._words = re.compile(rf"(?<!\w)({'|'.join(patterns)})(['’]s)?(?!\w)") if entries else None

    def find(self, text: str, start: int, end: int) -> Iterator[Reading]:
        for found in self._words.finditer(text, start, end) if self._words else ():
            word = _plain(found[1])
            if not (said := self._exact.get(word) or self._folded.get(word.casefold())):
                continue
            if said.startswith("/"):
                ipa = said.strip("/ ")
                ending = "ɪz" if ipa[-1] in "szʃʒʧʤ" else "s" if ipa[-1] in "ptkfθ" else "z"
                yield Reading(*found.span(), "ipa", ipa + ending * bool(found[2]))
            else:
                yield Reading(*found.span(1), "text", said)


def tidy_ipa(ipa: str, language: str) -> str:
    """From a dictionary's way of writing it to espeak-ng's, which puts the stress just before its vowel."""
    ipa = re.sub(
        r"[./‿()\[\]\u0361\u035c\u032f]", "", unicodedata.normalize("NFD", ipa).translate(_LOOKALIKES)
    )
    ipa = re.sub(rf"([ˈˌ])([^\s{_VOWELS}]+)(?=[{_VOWELS}])", r"\2\1", ipa)
    return ipa.replace("r", "ɹ") if language == "en" else ipa


def _plain(word: str) -> str:
    return unicodedata.normalize("NFC", " ".join(word.split())).replace("’", "'")


def _pattern(word: str) -> str:
    forms = dict.fromkeys([word, unicodedata.normalize("NFD", word)])
    either = "|".join(r"\s+".join(map(re.escape, form.split())).replace("'", "['’]") for form in forms)
    return f"(?:{either})" if word.isupper() else f"(?i:{either})"
