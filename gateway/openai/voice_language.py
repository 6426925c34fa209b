"""Matching a speech request's voice to its text's language, since each of OpenAI's voices speaks every language."""

from functools import cache, partial

from starlette.requests import Request

from speechfleet.client.event_loop import off_loop
from speechfleet.contract.names import find_unit
from speechfleet.contract.requests import SpeakRequest
from speechfleet.contract.ssml import read_ssml
from speechfleet.contract.voices import OPENAI_VOICES, TEXT_LANGUAGES, language_of, voices_for
from speechfleet.gateway.context import blocking_client_of, client_of
from speechfleet.host.text_language import TextLanguageDetector


async def other_locale(request: Request, speech: SpeakRequest) -> str | None:
    """The text's locale or language, if the request's voice is built in and speaks another."""
    voice = speech.voice
    if voice is None:
        unit = speech.unit or speech.default_unit
        voices = await client_of(request).voices.list()
        voice = next((each.name for each in voices if each.unit and find_unit(unit, [each.unit])), "")
    spoken = language_of(voice)
    if spoken is None:
        return None
    script = read_ssml(speech.text) if speech.markup == "ssml" else None
    if script and script.locale:
        return None if script.locale.partition("-")[0] == spoken else script.locale
    return await off_loop(partial(_contradicts, script.text if script else speech.text, spoken))


async def voice_in(request: Request, locale: str, unit: str | None, alias: str | None) -> str | None:
    """A built-in voice for the locale, from `unit` or from any that a worker serves. Its gender follows the alias's."""
    status = await off_loop(blocking_client_of(request).transport.status)
    units = [unit] if unit else [each for worker in status.workers for each in worker.units]
    voices = await client_of(request).voices.list()
    speaking = voices_for(locale, (each.name for each in voices if each.unit and find_unit(each.unit, units)))
    # The second letter of a Kokoro voice's name is its gender.
    gender = OPENAI_VOICES.get((alias or "").lower(), "af_")[1:3]
    return min(speaking, key=lambda name: name[1:3] != gender, default=None)


def _contradicts(text: str, language: str) -> str | None:
    return _detector().contradicts(text, language)


@cache
def _detector() -> TextLanguageDetector:
    return TextLanguageDetector(TEXT_LANGUAGES)
