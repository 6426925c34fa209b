"""Warnings for text that is clearly not in its voice's language."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from speechfleet.contract.languages import NAMES
from speechfleet.contract.results import JobWarning
from speechfleet.contract.voices import PIPER_VOICES, TEXT_LANGUAGES
from speechfleet.host.text_language import TextLanguageDetector
from speechfleet.worker.models.synthesis.spoken import SpokenUtterance, start_times
from speechfleet.worker.models.synthesis.text_part import TextPart

#: A single sentence is too short to judge, so utterances are grouped until they have this many characters.
_GROUP_CHARACTERS = 200
#: A group of utterances whose language is detected together also ends at a paragraph's end, if it is this long.
_MIN_PARAGRAPH_CHARACTERS = 40


def load_language_detector() -> TextLanguageDetector:
    return TextLanguageDetector(TEXT_LANGUAGES)


def language_warnings(
    detector: TextLanguageDetector, part: TextPart, values: Sequence[SpokenUtterance]
) -> list[JobWarning]:
    """A warning for each pair of voice and detected language, spanning from its first occurrence to its last."""
    found: dict[tuple[str, str], JobWarning] = {}
    times = start_times(values)
    for first, last in pairwise(_group_edges(part.text, values)):
        value = values[first]
        text = part.text[values[first - 1].until if first else 0 : values[last - 1].until]
        if language := detector.contradicts(text, value.language):
            key = (value.voice, language)
            if key not in found:
                spoken, other = (NAMES[each].title() for each in (value.language, language))
                message = (
                    f"The text is in {other}, and {value.voice} speaks {spoken}. {_advice(part, language)}"
                )
                found[key] = JobWarning(code="other_language", message=message, start=times[first])
            found[key].end = times[last]
    return list(found.values())


def locale_warnings(part: TextPart, values: Sequence[SpokenUtterance]) -> list[JobWarning]:
    """A warning if SSML declares a language that none of the job's voices speaks."""
    locale = part.script.locale
    language = (locale or "").partition("-")[0]
    if not language or any(value.language == language for value in values):
        return []
    message = f"xml:lang is {locale!r}, which the job's voice doesn't speak. {_advice(part, language)}"
    return [JobWarning(code="markup_ignored", message=message)]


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
