"""An open job that speaks a text."""

from functools import cached_property, partial

from speechfleet.contract.requests import SpeakRequest
from speechfleet.contract.script import Script
from speechfleet.contract.voices import choose_built_in, locale_of
from speechfleet.store.files.outputs import Outputs
from speechfleet.store.jobs.parts import Parts
from speechfleet.worker.jobs.errors import error_for, needing_extra
from speechfleet.worker.jobs.open_job import OpenJob
from speechfleet.worker.jobs.part import Part
from speechfleet.worker.jobs.voices import find_speaker
from speechfleet.worker.text.parts import TextPart, Voice, script_of
from speechfleet.worker.text.sentences import count_parts


class OpenText(OpenJob):
    has_listener = True

    def open(self, part: Part) -> TextPart:
        """Each part looks its voices up anew, so that it gets their present generations."""
        claim, request, script = part.claim, self._request, self._script
        voices = {name: self._voice(part.unit, name) for name in request.named_voices}
        own, others = voices[request.named_voices[0]], {name: voices[name] for name in script.voices if name}
        if (outputs := Outputs.of(self._redis, claim, self._settings.storage)) is None:
            raise error_for("lost")
        part.files.callback(outputs.leave)
        voice_for = partial(self._voice_for, part.unit)
        share = TextPart(
            script, claim.lease.part, outputs, own, others, voice_for, part.run_model, part.announce
        )
        self.expected_parts = count_parts(script.text)
        if not claim.record.seconds and self.expected_parts > 1:
            Parts(self._redis).plan(claim.lease, share.seconds, self.expected_parts)
        return share

    @property
    def _request(self) -> SpeakRequest:
        assert isinstance(self.plan.request, SpeakRequest)
        return self.plan.request

    @cached_property
    def _script(self) -> Script:
        with needing_extra():
            return script_of(self._request)

    def _voice(self, unit: str, name: str | None) -> Voice:
        settings = self._settings.units[unit]
        if built_in := settings.built_in_voices:
            return choose_built_in(name, unit, built_in, blends=settings.abilities().get("blends", False))
        return find_speaker(self._redis, name, self.plan.spec)

    def _voice_for(self, unit: str, language: str) -> str | None:
        """A built-in voice that speaks it, of this unit if it has one."""
        for each in (self._settings.units[unit], *self._settings.units.values()):
            for voice in each.built_in_voices:
                if (locale_of(voice) or "").partition("-")[0] == language:
                    return voice
        return None
