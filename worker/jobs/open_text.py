"""An open job whose input is a text to speak."""

from collections.abc import Callable
from functools import cached_property, partial

from speechfleet.contract.requests import SpeakRequest
from speechfleet.contract.script import Script
from speechfleet.contract.voices import choose_built_in, voices_for
from speechfleet.store.files.outputs import Outputs
from speechfleet.store.jobs.parts import Parts
from speechfleet.worker.jobs.errors import naming_missing_extra, refusal_error
from speechfleet.worker.jobs.open_job import OpenJob
from speechfleet.worker.jobs.part import Part
from speechfleet.worker.jobs.voices import find_speaker
from speechfleet.worker.models.base import AnyProcessor
from speechfleet.worker.models.synthesis.text_part import TextPart, Voice, script_of
from speechfleet.worker.text.sentences import count_parts


class OpenText(OpenJob):
    has_listener = True

    def open(self, part: Part) -> Callable[[AnyProcessor], TextPart]:
        claim, request, script = part.claim, self._request, self._script
        # Voices are looked up for every part, so that a replaced voice takes effect from the job's next part.
        voices = {name: self._voice(part.unit, name) for name in request.named_voices}
        main_voice = voices[request.named_voices[0]]
        markup_voices = {name: voices[name] for name in script.voices if name}
        if (outputs := Outputs.of(self._redis, claim, self._settings.storage)) is None:
            raise refusal_error("lost")
        part.resources.callback(outputs.leave)
        voice_for = partial(self._voice_for, part.unit)
        text_part = TextPart(
            script,
            claim.lease.part,
            outputs,
            main_voice,
            markup_voices,
            voice_for,
            part.run_model,
            part.announce,
        )
        self.expected_parts = count_parts(script.text)
        if not claim.record.seconds and self.expected_parts > 1:
            Parts(self._redis).plan(claim.lease, text_part.seconds, self.expected_parts)
        return lambda _: text_part

    @property
    def _request(self) -> SpeakRequest:
        assert isinstance(self.plan.request, SpeakRequest)
        return self.plan.request

    @cached_property
    def _script(self) -> Script:
        with naming_missing_extra():
            return script_of(self._request)

    def _voice(self, unit: str, name: str | None) -> Voice:
        settings = self._settings.units[unit]
        if built_in := settings.built_in_voices:
            if name is None and self._script.locale:
                name = next(iter(voices_for(self._script.locale, built_in)), None)
            return choose_built_in(name, unit, built_in, blends=settings.abilities().get("blends", False))
        return find_speaker(self._redis, name, self.plan.spec)

    def _voice_for(self, unit: str, language: str) -> str | None:
        """A built-in voice that speaks `language`, preferably one of this unit's."""
        for each in (self._settings.units[unit], *self._settings.units.values()):
            if voices := voices_for(language, each.built_in_voices):
                return voices[0]
        return None
