"""Kokoro's phonemes, from the release of espeak-ng that made its training data.

The later release that Piper bundles won't do, since its Portuguese and Italian differ in every second word.
"""

import ctypes
import os
import re
import threading
from functools import cache

import espeakng_loader

from speechfleet.contract.errors import FleetError

_ESPEAK_VOICES = {"en-gb": "en", "fr-fr": "fr"}
# Constants from espeak-ng's speak_lib.h.
_SYNCHRONOUS = 2
_DONT_EXIT = 0x8000
_UTF8 = 1
#: espeak-ng's phoneme mode for IPA, with a caret between the letters of one phoneme.
_TIED_IPA = 0x02 | 0x80 | ord("^") << 8
#: Kokoro has one symbol for each diphthong and affricate.
_TIED = {"a^ɪ": "I", "a^ʊ": "W", "e^ɪ": "A", "ɔ^ɪ": "Y", "o^ʊ": "O", "ə^ʊ": "Q"}
_TIED |= {"d^z": "ʣ", "d^ʒ": "ʤ", "s^s": "S", "t^s": "ʦ", "t^ʃ": "ʧ"}
#: Kokoro's English has fewer phonemes than espeak-ng's. These substitutions map one to the other, in order.
_ENGLISH = {r"ʔˌ?n\u0329": "tᵊn", r"(\S)\u0329": r"ᵊ\1", r"ə\^l": "ᵊl", "ʲ(?=[oə])": "j", "[ʲ\u0303]": ""}
_ENGLISH |= {"ɚ": "əɹ", "r": "ɹ", "[xç]": "k", "ɬ": "l", "ɾ": "T", "ʔ": "t", r"\Bɐ|ɐ(?![nm]?\b)": "ə"}
#: Kokoro swallows the word "I", and "I'm" or "I've", unless it has a secondary stress, which espeak-ng leaves out.
_ENGLISH[r"(?<!\S)I(?=[^\sˈˌ]*(?!\S))"] = "ˌI"
_ACCENTS = {
    "en-us": _ENGLISH | {"ɜːɹ?": "ɜɹ", r"ɪ\^?ə": "iə", "ː": "", "e": "A", "o": "ɔ", "ɹɹ": "ɹ"},
    "en-gb": _ENGLISH | {r"e\^ə": "ɛː", r"i\^ə": "ɪə", "e": "A", "o": "ɔ"},
}
#: Punctuation that goes straight to Kokoro. Punctuation inside a number or a word is left for espeak-ng to read.
_PUNCTUATION = re.compile(r'(\s*(?:[;!?—…"()¿¡«»]|[.,:](?!\w)|(?<!\w)[,:])[\s;!?—…"()¿¡«».,:]*)')
_PLAIN_PUNCTUATION = str.maketrans({"«": "“", "»": "”", "¿": None, "¡": None})
#: espeak-ng keeps global state, so only one thread may call it at a time.
_LOCK = threading.Lock()


def from_text(locale: str, text: str) -> str:
    fragments = _PUNCTUATION.split(text.replace("।", "."))
    fragments[::2] = [
        _to_kokoro_symbols(locale, _espeak(locale, words)) if words else "" for words in fragments[::2]
    ]
    phonemes = "".join(fragments).translate(_PLAIN_PUNCTUATION).replace("...", "…")
    return re.sub(r'(?<![^\s(])"', "“", phonemes).replace('"', "”")


def from_ipa(locale: str, ipa: str) -> str:
    for tied in _TIED:
        if not locale.startswith("en") or tied not in ("d^z", "s^s", "t^s"):
            ipa = ipa.replace(tied.replace("^", ""), tied)
    return _to_kokoro_symbols(locale, re.sub("e(?=ə)", "e^", ipa) if locale == "en-gb" else ipa)


def _to_kokoro_symbols(locale: str, ipa: str) -> str:
    for tied, symbol in _TIED.items():
        ipa = ipa.replace(tied, symbol)
    for pattern, symbols in _ACCENTS.get(locale, {}).items():
        ipa = re.sub(pattern, symbols, ipa)
    return re.sub(r"[\^-]", "", ipa)


def _espeak(locale: str, words: str) -> str:
    encoded = words.encode()
    rest = ctypes.c_char_p(encoded)
    clauses = []
    with _LOCK:
        library = _library()
        if library.espeak_SetVoiceByName(_ESPEAK_VOICES.get(locale, locale).encode()):
            raise FleetError("load_failed", f"espeak-ng has no data for {locale}. Reinstall espeakng-loader.")
        while rest.value:
            clauses.append(library.espeak_TextToPhonemes(ctypes.byref(rest), _UTF8, _TIED_IPA) or b"")
    del encoded  # espeak-ng reads the encoded text through a pointer, so the bytes must live until here.
    # espeak-ng wraps a foreign word in language markers such as (en), which are not phonemes.
    return re.sub(r"\([^)]*\)", "", b" ".join(clauses).decode(errors="ignore")).strip()


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(espeakng_loader.get_library_path())
    data = espeakng_loader.get_data_path()
    library.espeak_TextToPhonemes.restype = ctypes.c_char_p
    if library.espeak_Initialize(_SYNCHRONOUS, 0, os.fsencode(data), _DONT_EXIT) <= 0:
        raise FleetError("load_failed", f"espeak-ng can't read {data}. Its path may have up to 159 bytes.")
    return library
