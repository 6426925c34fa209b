"""Bringing a text down to the letters that a voice can pronounce."""

import re
import unicodedata

from anyascii import anyascii

#: The scripts of the languages that don't use Latin letters, as Unicode's names begin. Every voice takes Latin too.
_SCRIPTS = {
    "ARABIC": "ar fa ur ku",
    "ARMENIAN": "hy",
    "BENGALI": "bn",
    "CJK": "cmn ja yue zh",
    "CYRILLIC": "be bg kk mk ru sr uk",
    "DEVANAGARI": "hi mr ne",
    "GEORGIAN": "ka",
    "GREEK": "el",
    "HANGUL": "ko",
    "HEBREW": "he",
    "HIRAGANA": "ja",
    "KATAKANA": "ja",
    "MALAYALAM": "ml",
    "TAMIL": "ta",
    "TELUGU": "te",
    "THAI": "th",
}
_PLAIN = str.maketrans(
    {"’": "'", "‘": "'", "ʼ": "'", "′": "'", "″": '"', "“": '"', "”": '"', "−": "-", "⁄": "/"}
)
_PLAIN |= str.maketrans(
    {"‐": "-", "‑": "-", "º": "°", "™": " ", "®": " ", "。": ". ", "、": ", ", "\u200b": " "}
)
#: Piper reads what stands in double brackets as phonemes.
_PLAIN |= str.maketrans({"[": "(", "]": ")", "{": "(", "}": ")"})
_SIGNS = "$€£¥₹₩₽₺₪₴₦₱¢°±×÷≈≠≤≥©§²³‰"


def tidy(text: str) -> str:
    """One form for each character, and nothing that is invisible."""
    # Unicode's own folding would make 11/2 of 1½, and 102 of 10².
    text = re.sub(r"(?=[¼-¾⅐-⅞])", " ", text).translate(_PLAIN)
    text = re.sub(
        r"(?<=\d)(?![²³](?![⁰¹²³⁴-⁹]))⁻?[⁰¹²³⁴-⁹]+",
        lambda run: f"^{unicodedata.normalize('NFKC', run[0])}",
        text,
    )
    text = re.sub(r"[^²³]+", lambda run: unicodedata.normalize("NFKC", run[0]), text).translate(_PLAIN)
    text = "".join(" " if unicodedata.category(each) == "Cc" else each for each in text)
    text = "".join(each for each in text if unicodedata.category(each) != "Cf" and each not in "\ufe0e\ufe0f")
    # Digits of any script are the same numbers.
    return " ".join(re.sub(r"\d", lambda digit: str(int(digit[0])), text).split())


def pronounceable(text: str, language: str) -> tuple[str, str]:
    """The text with other scripts in Latin letters and without pictures, and the characters that had to go."""
    scripts = ("LATIN", *(script for script, languages in _SCRIPTS.items() if language in languages.split()))
    said, strange = [], []
    for at, each in enumerate(text):
        kind, name = unicodedata.category(each), unicodedata.name(each, "")
        if language == "en" and each > "\u017f" and name.startswith(("LATIN", "COMBINING")):
            said.append(anyascii(each))  # The phonemiser would read out its code.
        elif (
            _is_symbol(text, at)
            or each.isascii()
            or each in _SIGNS
            or kind[0] in "PZ"
            or name.startswith((*scripts, "COMBINING"))
        ):
            said.append(each)
        else:
            said.append(anyascii(each) if kind[0] in "LMN" else " ")
            strange.append(each)
    return " ".join("".join(said).translate(_PLAIN).split()), "".join(strange)


def _is_symbol(text: str, at: int) -> bool:
    """Whether a Greek letter stands alone there, as in 2π or 5 μg."""
    return "Α" <= text[at] <= "ω" and len(re.findall(r"[Ά-ώ]", text[max(0, at - 1) : at + 2])) == 1
