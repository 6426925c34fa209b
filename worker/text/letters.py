"""Reducing a text to the characters that a voice can pronounce."""

import re
import unicodedata

from anyascii import anyascii

#: The languages that use each non-Latin script. A script's key is the first word of its letters' Unicode names. Latin
#: is not listed, since every voice accepts it.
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
#: Brackets become parentheses, since Piper would read text in double brackets as phonemes.
_PLAIN |= str.maketrans({"[": "(", "]": ")", "{": "(", "}": ")"})
_SIGNS = "$€£¥₹₩₽₺₪₴₦₱¢°±×÷≈≠≤≥©§²³‰"


def tidy(text: str) -> str:
    """Normalise Unicode variants of characters, remove invisible ones, and collapse white space."""
    # Handle fractions and superscripts before NFKC, which would turn 1½ into 11/2, and 10² into 102.
    text = re.sub(r"(?=[¼-¾⅐-⅞])", " ", text).translate(_PLAIN)
    text = re.sub(
        r"(?<=\d)(?![²³](?![⁰¹²³⁴-⁹]))⁻?[⁰¹²³⁴-⁹]+",
        lambda match: f"^{unicodedata.normalize('NFKC', match[0])}",
        text,
    )
    text = re.sub(r"[^²³]+", lambda match: unicodedata.normalize("NFKC", match[0]), text).translate(_PLAIN)
    text = "".join(" " if unicodedata.category(each) == "Cc" else each for each in text)
    text = "".join(each for each in text if unicodedata.category(each) != "Cf" and each not in "\ufe0e\ufe0f")
    # Convert the digits of every script to ASCII.
    return " ".join(re.sub(r"\d", lambda digit: str(int(digit[0])), text).split())


def pronounceable(text: str, language: str) -> tuple[str, str]:
    """Transliterate foreign scripts and drop emoji. Returns the new text, and the characters that were replaced."""
    scripts = ("LATIN", *(script for script, languages in _SCRIPTS.items() if language in languages.split()))
    kept, replaced = [], []
    for at, each in enumerate(text):
        category = unicodedata.category(each)
        name = unicodedata.name(each, "")
        if language == "en" and each > "\u017f" and name.startswith(("LATIN", "COMBINING")):
            # espeak-ng's English reads a rare Latin letter or accent as its code point, so convert it to ASCII.
            kept.append(anyascii(each))
        elif (
            _is_symbol(text, at)
            or each.isascii()
            or each in _SIGNS
            or category[0] in "PZ"
            or name.startswith((*scripts, "COMBINING"))
        ):
            kept.append(each)
        else:
            kept.append(anyascii(each) if category[0] in "LMN" else " ")
            replaced.append(each)
    return " ".join("".join(kept).translate(_PLAIN).split()), "".join(replaced)


def _is_symbol(text: str, at: int) -> bool:
    """Whether the character at `at` is a Greek letter that stands alone, as in 2π or 5 μg."""
    return "Α" <= text[at] <= "ω" and len(re.findall(r"[Ά-ώ]", text[max(0, at - 1) : at + 2])) == 1
