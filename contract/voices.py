"""Voices: their names, and what the fleet says of them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from pydantic import BaseModel

from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_VOICE_NAME_CHARACTERS
from speechfleet.contract.names import suggest

#: Each of OpenAI's voices, and the one of Kokoro's that stands for it.
OPENAI_VOICES = {
    "alloy": "af_alloy",
    "ash": "am_fenrir",
    "ballad": "bm_george",
    "cedar": "am_michael",
    "coral": "af_bella",
    "echo": "am_echo",
    "fable": "bm_fable",
    "marin": "af_heart",
    "nova": "af_nova",
    "onyx": "am_onyx",
    "sage": "af_sarah",
    "shimmer": "af_aoede",
    "verse": "am_puck",
}
#: Kokoro's locales, by a voice's first letter. Japanese and Mandarin would need other phonemisers.
KOKORO_LOCALES = {"a": "en-us", "b": "en-gb", "e": "es", "f": "fr-fr", "h": "hi", "i": "it", "p": "pt-br"}
_PIPER_NAMES = """
ar_JO-kareem bg_BG-dimitar ca_ES-upc_ona cs_CZ-jirka da_DK-talesyntese de_DE-thorsten el_GR-rapunzelina en_US-ljspeech
es_ES-davefx fa_IR-amir fi_FI-harri fr_FR-siwis hi_IN-pratham hu_HU-anna id_ID-news_tts is_IS-salka it_IT-paola
ka_GE-natia ko_KR-kss lv_LV-aivars nl_NL-pim no_NO-talesyntese pl_PL-gosia pt_BR-faber ro_RO-mihai ru_RU-irina
sk_SK-lili sl_SI-artur sv_SE-nst sw_CD-lanfrica tr_TR-dfki uk_UA-lada vi_VN-vais1000 zh_CN-huayan
"""
#: A Piper voice for each language, to suggest when the fleet has no voice for it.
PIPER_VOICES = {name[:2]: f"{name}-medium" for name in _PIPER_NAMES.split()}
#: The languages that a text to speak is told apart by.
TEXT_LANGUAGES = [*PIPER_VOICES, "bn", "he", "ja", "ta", "th", "ur"]
_MAX_LISTED = 10


class SpeakerEntry(BaseModel):
    """An entry of the speaker cache: what one model has derived from a voice, such as an embedding."""

    #: The model's name, and a digest of its weights.
    model: str
    generation: int
    bytes: int
    url: str
    #: The workers that have the entry in memory.
    holders: list[str] = []
    last_used: float


class VoiceInfo(BaseModel):
    name: str
    #: Zero for a built-in voice. Each upload under a name has the next number.
    generation: int
    #: The unit that a built-in voice belongs to.
    unit: str | None = None
    #: The name of the API key that enrolled the voice. A voice with no owner is shared by all keys.
    owner: str | None = None
    #: The length of the voice's reference recording.
    seconds: float | None = None
    created: float | None = None
    derived: list[SpeakerEntry] = []


def voice_name(name: object, of: str = "voice") -> str:
    """Tidy a voice's or a channel's name for display. Raises ValueError if the name is not allowed."""
    if not isinstance(name, str):
        raise ValueError(f"a {of}'s name must be text")
    name = " ".join(name.split())
    kinds = {unicodedata.category(character) for character in name}
    if kinds <= {"Cf", "Zs"}:
        raise ValueError(f"a {of}'s name can't be blank")
    if kinds & {"Cc", "Cs"}:
        raise ValueError(f"a {of}'s name can't hold control characters")
    if len(name) > MAX_VOICE_NAME_CHARACTERS:
        raise ValueError(f"a {of}'s name may have up to {MAX_VOICE_NAME_CHARACTERS} characters")
    return name


def fold_voice(name: str) -> str:
    """A voice's canonical name. It is part of the voice's Redis key, so new rules here would lose stored voices."""
    name = "".join(each for each in name if unicodedata.category(each) != "Cf")
    return " ".join(unicodedata.normalize("NFKC", unicodedata.normalize("NFKD", name).casefold()).split())


def find_voice(name: str, voices: Iterable[str]) -> str | None:
    return next((voice for voice in voices if fold_voice(voice) == fold_voice(name)), None)


def blend_of(name: str) -> list[tuple[str, float]]:
    """The voices and weights of a name such as `af_heart(2)+af_sky`."""
    shares = (
        re.fullmatch(r"(.+?) ?\((\d{1,3}(?:\.\d{1,3})?)\)|(.*)", each.strip()) for each in name.split("+")
    )
    return [(each[1] or each[3], float(each[2] or 1)) for each in shares if each]


def find_built_in(name: str, voices: Sequence[str], *, blends: bool) -> str | None:
    """A built-in voice or blend as the unit spells it, or None if the unit doesn't have it."""
    if not blends:
        return find_voice(name, voices)
    shares = [(find_voice(each, voices), weight) for each, weight in blend_of(name)]
    if not all(voice and weight for voice, weight in shares):
        return None
    return "+".join(f"{voice}" if weight == 1 else f"{voice}({weight:g})" for voice, weight in shares)


def choose_built_in(name: str | None, unit: str, voices: Sequence[str], *, blends: bool) -> str:
    """The built-in voice that a job names, or with no name the unit's first. Raises `unknown_voice`."""
    if name is None:
        return voices[0]
    # OpenAI's voice names map to Kokoro's voices. `blends` identifies Kokoro, the only kind that blends.
    wanted = OPENAI_VOICES.get(name.lower(), name) if blends else name
    if voice := find_built_in(wanted, voices, blends=blends):
        return voice
    refuse_unoffered(name)
    listed = ", ".join(voices[:_MAX_LISTED])
    if len(voices) > _MAX_LISTED:
        listed += ", and more: speechfleet voices list"
    raise FleetError(
        "unknown_voice",
        f"{unit} has no voice {name!r}. It has {listed}. An enrolled voice needs a clone unit.",
    )


def refuse_unoffered(name: str) -> None:
    if re.match(r"(?i)[jz][fm]_", name):
        raise FleetError(
            "unknown_voice", f"Kokoro's Japanese and Mandarin voices, such as {name!r}, are not offered."
        )


def not_enrolled(name: str | None, enrolled: Iterable[str] = ()) -> FleetError:
    fault = "Name an enrolled voice" if name is None else f"No voice {name!r} is enrolled"
    hint = suggest(name or "", enrolled, 0.6) or ". Add one: speechfleet voices add NAME AUDIO"
    return FleetError("unknown_voice", fault + hint)


def locale_of(voice: str) -> str | None:
    """The locale in a built-in voice's name: `en-us` for Piper's `en_US-john-medium` and for Kokoro's `af_heart`."""
    if piper := re.match(r"[a-z]{2,3}(_[A-Z]{2})?(?=-)", voice):
        return piper[0].lower().replace("_", "-")
    return KOKORO_LOCALES.get(voice[0]) if re.match(r".[fm]_", voice) else None


def language_of(voice: str) -> str | None:
    locale = locale_of(voice)
    return locale and locale.partition("-")[0]


def voices_for(locale: str, voices: Iterable[str]) -> list[str]:
    """The built-in voices that speak a locale's language, or only those of its region if there are any."""
    speaking = [voice for voice in voices if language_of(voice) == locale.partition("-")[0]]
    return [voice for voice in speaking if locale_of(voice) == locale] or speaking
