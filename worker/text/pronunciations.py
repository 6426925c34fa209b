"""Finding the words that have a custom pronunciation in a job or a unit, and converting their IPA for espeak-ng."""

import re
import unicodedata
from collections.abc import Iterator, Mapping

from speechfleet.contract.script import Reading

_VOWELS = "aeiouyæøœɐɑɒɔəɚɛɜɝɨɪɯʉʊʌʏɤɘɵɞɶᵻ"
_LOOKALIKES = str.maketrans({"g": "ɡ", "'": "ˈ", ":": "ː", "ʤ": "dʒ", "ʧ": "tʃ", "ɫ": "l", "ɝ": "ɜː"})


class Lexicon:
    """Custom pronunciations. An entry matches in any case, unless it is all capitals as in "US". Exact case wins."""

    def __init__(self, unit: Mapping[str, str], job: Mapping[str, str]) -> None:
        replaced = {word.casefold() for word in job}
        entries = {
            word: pronunciation for word, pronunciation in unit.items() if word.casefold() not in replaced
        } | dict(job)
        self._exact = {_normalized(word): pronunciation for word, pronunciation in entries.items()}
        self._folded = {
            word.casefold(): pronunciation
            for word, pronunciation in self._exact.items()
            if not word.isupper()
        }
        patterns = (_pattern(word) for word in sorted(self._exact, key=len, reverse=True))
        self._words = re.compile(rf"(?<!\w)({'|'.join(patterns)})(['’]s)?(?!\w)") if entries else None

    def find(self, text: str, start: int, end: int) -> Iterator[Reading]:
        if not self._words:
            return
        for match in self._words.finditer(text, start, end):
            word = _normalized(match[1])
            pronunciation = self._exact.get(word) or self._folded.get(word.casefold())
            if not pronunciation:
                continue
            if pronunciation.startswith("/"):
                ipa = pronunciation.strip("/ ")
                if match[2]:
                    ipa += _possessive_ending(ipa)
                yield Reading(*match.span(), "ipa", ipa)
            else:
                yield Reading(*match.span(1), "text", pronunciation)


def tidy_ipa(ipa: str, language: str) -> str:
    """Convert a dictionary's IPA to espeak-ng's, which puts a stress mark before the vowel and not the syllable."""
    ipa = re.sub(
        r"[./‿()\[\]\u0361\u035c\u032f]", "", unicodedata.normalize("NFD", ipa).translate(_LOOKALIKES)
    )
    ipa = re.sub(rf"([ˈˌ])([^\s{_VOWELS}]+)(?=[{_VOWELS}])", r"\2\1", ipa)
    return ipa.replace("r", "ɹ") if language == "en" else ipa


def _possessive_ending(ipa: str) -> str:
    """The IPA for an English "'s" after a word, which depends on the word's last phoneme."""
    if ipa[-1] in "szʃʒʧʤ":
        return "ɪz"
    return "s" if ipa[-1] in "ptkfθ" else "z"


def _normalized(word: str) -> str:
    return unicodedata.normalize("NFC", " ".join(word.split())).replace("’", "'")


def _pattern(word: str) -> str:
    forms = dict.fromkeys([word, unicodedata.normalize("NFD", word)])
    either = "|".join(r"\s+".join(map(re.escape, form.split())).replace("'", "['’]") for form in forms)
    return f"(?:{either})" if word.isupper() else f"(?i:{either})"
