"""What a protocol tells a live session: the fields of its jobs, its sample rate, and how to find its turns."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from speechfleet.client.options import SubmitOptions
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.gateway.live.endpointing import TurnRules

#: The job fields that a live caller may set, beside `language` and `prompt`.
LIVE_JOB_FIELDS = ("keywords", "words", "redact", "translate", "unit", "metadata", "priority")


@dataclass(frozen=True)
class LiveSettings:
    #: The fields and the options of each utterance's job.
    fields: Mapping[str, Any]
    options: SubmitOptions
    sample_rate: int
    requested_rules: TurnRules
    wants_partials: bool = True

    @cached_property
    def request(self) -> TranscribeRequest:
        return TranscribeRequest.parse(self.fields)

    @property
    def emits_partials(self) -> bool:
        """Partials are off with `redact`: one could show the start of a number before redaction can recognise it."""
        return self.wants_partials and not self.request.redact

    @property
    def rules(self) -> TurnRules:
        rules = self.requested_rules
        if rules.pause_seconds is None:
            rules = replace(rules, preroll_seconds=10, soft_max_seconds=20)
        if self.request.redact:
            # A number that is cut must be redacted on suspicion alone, so pauses between digits should not split it.
            rules = replace(rules, soft_max_seconds=60, hard_max_seconds=60)
            if rules.pause_seconds is not None:
                rules = replace(rules, pause_seconds=max(2, rules.pause_seconds))
        return rules
