"""The names of punctuation marks, for text that is spelt out. espeak-ng would take the marks themselves for pauses."""

import unicodedata

_MARKS = ".,-_/:"
_NAMES = {
    "en": ("dot", "comma", "dash", "underscore", "slash", "colon"),
    "de": ("Punkt", "Komma", "Bindestrich", "Unterstrich", "Schrägstrich", "Doppelpunkt"),
    "es": ("punto", "coma", "guion", "guion bajo", "barra", "dos puntos"),
    "fr": ("point", "virgule", "tiret", "tiret bas", "barre oblique", "deux points"),
    "it": ("punto", "virgola", "trattino", "trattino basso", "barra", "due punti"),
    "pt": ("ponto", "vírgula", "hífen", "sublinhado", "barra", "dois pontos"),
}
#: Every voice can read these signs in its own language.
_READABLE = "&+=@%$€£"


def sign_name(sign: str, language: str) -> str:
    """What to say for a sign, in English where the language has no name for it here. A space gives nothing."""
    if sign in _MARKS:
        return _NAMES.get(language, _NAMES["en"])[_MARKS.index(sign)]
    if sign in _READABLE:
        return sign
    return unicodedata.name(sign, "").lower() if unicodedata.category(sign)[0] in "PS" else ""


def decimal_point(language: str) -> str:
    return "point" if language == "en" else sign_name(".", language)
