"""Voices: their names, and what the fleet says of them."""

import unicodedata
from collections.abc import Iterable, Sequence

from pydantic import BaseModel

from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_VOICE_NAME_CHARACTERS
from speechfleet.contract.names import suggest


class SpeakerEntry(BaseModel):
    """What one model has derived from a voice."""

    #: The model's name, and a digest of its weights.
    model: str
    generation: int
    bytes: int
    url: str
    #: The workers that have it in memory.
    holders: list[str] = []
    last_used: float


class VoiceInfo(BaseModel):
    name: str
    #: Zero for a built-in voice. Each upload under a name has the next number.
    generation: int
    #: The unit that a built-in voice belongs to.
    unit: str | None = None
    #: The name of the key that enrolled it. With none, it is for all to use.
    owner: str | None = None
    #: The reference's length.
    seconds: float | None = None
    created: float | None = None
    derived: list[SpeakerEntry] = []


def voice_name(name: object, of: str = "voice") -> str:
    """The name as it is shown. Raises ValueError for one that can't be a voice's."""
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
    """A voice's canonical name. It is a key in Redis, so changing it changes the voice format."""
    name = "".join(each for each in name if unicodedata.category(each) != "Cf")
    return " ".join(unicodedata.normalize("NFKC", unicodedata.normalize("NFKD", name).casefold()).split())


def find_voice(name: str, voices: Iterable[str]) -> str | None:
    return next((voice for voice in voices if fold_voice(voice) == fold_voice(name)), None)


def choose_built_in(name: str | None, unit: str, voices: Sequence[str]) -> str:
    """One of a Piper unit's voices. The first is its default."""
    if (voice := voices[0] if name is None else find_voice(name, voices)) is None:
        raise FleetError(
            "unknown_voice",
            f"{unit} has no voice {name!r}. It has {', '.join(voices)}. An enrolled voice needs a clone unit.",
        )
    return voice


def not_enrolled(name: str | None, enrolled: Iterable[str] = ()) -> FleetError:
    fault = "Name an enrolled voice" if name is None else f"No voice {name!r} is enrolled"
    hint = suggest(name or "", enrolled, 0.6) or ". Add one: speechfleet voices add NAME AUDIO"
    return FleetError("unknown_voice", fault + hint)
