"""Warnings for text that is clearly not in its voice's language."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from speechfleet.contract.languages import NAMES
from speechfleet.contract.results import JobWarning
from speechfleet.worker.models.synthesis.spoken import SpokenUtterance, start_times
from speechfleet.worker.models.synthesis.text_part import TextPart
from speechfleet.worker.text.language import TextLanguageDetector

_PIPER_NAMES = """
ar_JO-kareem bg_BG-dimitar ca_ES-upc_ona cs_CZ-jirka da_DK-talesyntese de_DE-thorsten el_GR-rapunzelina en_US-ljspeech
es_ES-davefx fa_IR-amir fi_FI-harri fr_FR-siwis hi_IN-pratham hu_HU-anna id_ID-news_tts is_IS-salka it_IT-paola
ka_GE-natia ko_KR-kss lv_LV-aivars nl_NL-pim no_NO-talesyntese pl_PL-gosia pt_BR-faber ro_RO-mihai ru_RU-irina
sk_SK-lili sl_SI-artur sv_SE-nst sw_CD-lanfrica tr_TR-dfki uk_UA-lada vi_VN-vais1000 zh_CN-huayan
"""
#: A Piper voice for each language, to suggest when the fleet has no voice for it.
PIPER_VOICES = {name[:2]: f"{name}-medium" for name in _PIPER_NAMES.split()}
#: A single sentence is too short to judge, so utterances are grouped until they have this many characters.
_GROUP_CHARACTERS = 200
#: A group of utterances whose language is detected together also ends at a paragraph's end, if it is this long.
_MIN_PARAGRAPH_CHARACTERS = 40
#: No language is detected for utterances with fewer letters than this. Letters are counted in UTF-8 bytes, so that a
#: CJK character counts for more.
_MIN_LETTER_BYTES = 20
#: A warning needs the detected language to have this probability, and these odds against the voice's language.
_MIN_PROBABILITY, _MIN_ODDS = 0.6, 300


def load_language_detector() -> TextLanguageDetector:
    return TextLanguageDetector([*PIPER_VOICES, "bn", "he", "ja", "ta", "th", "ur"])


def language_warnings(
    detector: TextLanguageDetector, part: TextPart, values: Sequence[SpokenUtterance]
) -> list[JobWarning]:
    """A warning for each pair of voice and detected language, spanning from its first occurrence to its last."""
    found: dict[tuple[str, str], JobWarning] = {}
    times = start_times(values)
    for first, last in pairwise(_group_edges(part.text, values)):
        value = values[first]
        text = part.text[values[first - 1].until if first else 0 : values[last - 1].until]
        if len("".join(filter(str.isalpha, text)).encode()) < _MIN_LETTER_BYTES:
            continue
        probabilities = detector.probabilities(text)
        language = max(probabilities, key=probabilities.__getitem__)
        if probabilities[language] > max(_MIN_PROBABILITY, _MIN_ODDS * probabilities.get(value.language, 1)):
            key = (value.voice, language)
            if key not in found:
                spoken, other = (NAMES[each].title() for each in (value.language, language))
                message = (
                    f"The text is in {other}, and {value.voice} speaks {spoken}. {_advice(part, language)}"
                )
                found[key] = JobWarning(code="other_language", message=message, start=times[first])
            found[key].end = times[last]
    return list(found.values())


def _group_edges(text: str, values: Sequence[SpokenUtterance]) -> Iterator[int]:
    """The indexes in `values` at which groups of utterances begin and end. A group has only one voice."""
    start = 0
    yield 0
    for number, (value, following) in enumerate(pairwise(values), 1):
        enough = _MIN_PARAGRAPH_CHARACTERS if text[value.until - 1] == "\n" else _GROUP_CHARACTERS
        if value.voice != following.voice or value.until - start >= enough:
            yield number
            start = value.until
    yield len(values)


def _advice(part: TextPart, language: str) -> str:
    if voice := part.voice_for(language):
        return f"Use the voice {voice}."
    if language in PIPER_VOICES:
        return f"Add {PIPER_VOICES[language]} to the voices of a piper unit such as tts, and use that."
    return "No built-in voice speaks it."
