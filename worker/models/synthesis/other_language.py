"""Warning of text that is clearly not in its voice's language."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from speechfleet.contract.languages import NAMES
from speechfleet.contract.results import JobWarning
from speechfleet.worker.models.synthesis.spoken import Spoken, clock_of
from speechfleet.worker.text.language import LanguageNamer
from speechfleet.worker.text.parts import TextPart

_PIPER_NAMES = """
ar_JO-kareem bg_BG-dimitar ca_ES-upc_ona cs_CZ-jirka da_DK-talesyntese de_DE-thorsten el_GR-rapunzelina en_US-ljspeech
es_ES-davefx fa_IR-amir fi_FI-harri fr_FR-siwis hi_IN-pratham hu_HU-anna id_ID-news_tts is_IS-salka it_IT-paola
ka_GE-natia ko_KR-kss lv_LV-aivars nl_NL-pim no_NO-talesyntese pl_PL-gosia pt_BR-faber ro_RO-mihai ru_RU-irina
sk_SK-lili sl_SI-artur sv_SE-nst sw_CD-lanfrica tr_TR-dfki uk_UA-lada vi_VN-vais1000 zh_CN-huayan
"""
#: For a language that the fleet has no voice for, one that it could add.
PIPER_VOICES = {name[:2]: f"{name}-medium" for name in _PIPER_NAMES.split()}
#: Sentences are judged together until they have the first many characters, or a paragraph ends after the second.
_STRETCH, _MIN_PARAGRAPH = 200, 40
#: In bytes, so that a script with few letters to a word counts alike.
_MIN_JUDGED = 20
_MIN_PROBABILITY, _MIN_ODDS = 0.6, 300


def open_namer() -> LanguageNamer:
    return LanguageNamer([*PIPER_VOICES, "bn", "he", "ja", "ta", "th", "ur"])


def language_warnings(namer: LanguageNamer, part: TextPart, values: Sequence[Spoken]) -> list[JobWarning]:
    """One for each voice and language, from the first such stretch to the last."""
    found: dict[tuple[str, str], JobWarning] = {}
    clock = clock_of(values)
    for first, last in pairwise(_stretches(part.text, values)):
        said = values[first]
        text = part.text[values[first - 1].until if first else 0 : values[last - 1].until]
        if len("".join(filter(str.isalpha, text)).encode()) < _MIN_JUDGED:
            continue
        probabilities = namer.probabilities(text)
        language = max(probabilities, key=probabilities.__getitem__)
        if probabilities[language] > max(_MIN_PROBABILITY, _MIN_ODDS * probabilities.get(said.language, 1)):
            if (key := (said.voice, language)) not in found:
                own, other = (NAMES[each].title() for each in (said.language, language))
                message = f"The text is in {other}, and {said.voice} speaks {own}. {_cure(part, language)}"
                found[key] = JobWarning(code="other_language", message=message, start=clock[first])
            found[key].end = clock[last]
    return list(found.values())


def _stretches(text: str, values: Sequence[Spoken]) -> Iterator[int]:
    yield (start := 0)
    for number, (said, following) in enumerate(pairwise(values), 1):
        enough = _MIN_PARAGRAPH if text[said.until - 1] == "\n" else _STRETCH
        if said.voice != following.voice or said.until - start >= enough:
            yield number
            start = said.until
    yield len(values)


def _cure(part: TextPart, language: str) -> str:
    if voice := part.voice_for(language):
        return f"Use the voice {voice}."
    if language in PIPER_VOICES:
        return f"Add {PIPER_VOICES[language]} to the voices of a piper unit such as tts, and use that."
    return "No built-in voice speaks it."
