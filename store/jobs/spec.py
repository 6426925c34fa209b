"""What a producer asked for, from the client or from a bare Celery message."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

from kombu.utils import json as celery_json
from pydantic import BaseModel

from speechfleet.contract.chains import parse_chained
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import (
    REQUESTS,
    SPEAKER_FIELDS,
    CallRequest,
    DiarizeRequest,
    Priority,
    TranscribeRequest,
)
from speechfleet.store.jobs.messages import FAULT_FIELD, Message

#: What a spec keeps of a Celery request, so that a job which is sent again loses none of it.
_ENVELOPE = (
    "callbacks",
    "chain",
    "chord",
    "errbacks",
    "group",
    "group_index",
    "ignore_result",
    "parent_id",
    "root_id",
)


#: Some stored records have this among their fields. It is no option of a request, and is dropped as they are read.
_STORED_MARKER = "speechfleet_owner"


class JobSpec(BaseModel):
    """A job's request, stored unchecked. The worker that runs the job validates it."""

    task: str
    unit: str
    priority: Priority
    fields: dict[str, Any] = {}
    #: The task's positional arguments: the result before it in a chain.
    previous: list[Any] = []
    #: The message's callbacks, chain and chord, by the names that Celery's request gives them.
    envelope: dict[str, Any] = {}
    #: The client's copy of the audio, which the job owns.
    upload: str | None = None
    #: Its message did not hold a task's arguments in plain JSON.
    garbled: bool = False
    #: What is wrong with its message, where that is known.
    fault: str | None = None
    #: The client has checked it, so a field that a worker doesn't know comes from a newer release.
    checked: bool = False
    #: A digest of the request and its audio, for a job with an idempotency key.
    digest: str | None = None
    #: The URL that a gateway tells of the job's end.
    webhook: str | None = None
    #: The name of the key that sent it.
    owner: str | None = None
    #: Voices for this job alone: each one's recording, in the job's folder.
    references: dict[str, str] | None = None
    #: That folder, if the job has files there before it runs.
    folder: str | None = None
    #: Whether it counts as a job, with its audio. Dictation counts its utterances instead.
    is_metered: bool = True

    @cached_property
    def first_unit(self) -> str:
        """The unit that runs first. That is `unit`, except for a transcript with speakers, which is diarized first."""
        if self.task == TranscribeRequest.task and any(map(self.fields.get, ("diarize", *SPEAKER_FIELDS))):
            with suppress(FleetError):  # The job's own unit then fails it.
                if parse_chained(TranscribeRequest, self.fields, self.previous).diarization:
                    return DiarizeRequest.default_unit or ""
        return self.unit

    @property
    def checked_steps(self) -> list[dict[str, Any]]:
        """The steps of `then`, if a client has checked them."""
        steps: list[dict[str, Any]] = self.fields.get("then", []) if self.checked else []
        return steps

    @property
    def step_tasks(self) -> list[str]:
        """Empty if the steps are invalid, which fails the job."""
        with suppress(FleetError, KeyError):
            return [step["task"] for step in CallRequest.parse({"then": self.fields["then"]}).then]
        return []

    @property
    def redacts(self) -> bool:
        """Whether the job or any of its steps has `redact`. The fields may be invalid, and that still counts."""
        then = self.fields.get("then")
        steps = then if isinstance(then, list) else [then]
        return any(isinstance(fields, dict) and fields.get("redact") for fields in (self.fields, *steps))

    @property
    def has_audio(self) -> bool:
        """Whether it hears or makes any."""
        return any(REQUESTS[task].has_audio for task in (self.task, *self.step_tasks) if task in REQUESTS)

    def dump(self) -> str:
        """Only the envelope uses Celery's JSON, whose special keys could also occur in a user's payload."""
        stored = {
            name: value for name in type(self).model_fields if (value := getattr(self, name)) is not None
        } | {"envelope": celery_json.dumps(self.envelope)}
        try:
            return json.dumps(stored)
        except TypeError:
            return json.dumps(stored | {"fields": {}, "previous": [], "garbled": True})

    @classmethod
    def load(cls, text: str) -> Self:
        stored = json.loads(text)
        if stored.get("checked"):
            stored["fields"].pop(_STORED_MARKER, None)
        try:
            envelope = celery_json.loads(stored["envelope"])
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError):
            envelope = json.loads(stored["envelope"])
        return cls.model_validate(stored | {"envelope": envelope})

    @classmethod
    def from_request(
        cls,
        task: str,
        queue: tuple[str, Priority],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        request: Mapping[str, Any],
    ) -> Self:
        """`queue` is the unit and priority that it was sent to. A `unit` in the request outranks that."""
        named = kwargs.get("unit")
        return cls(
            task=task,
            unit=named[:64].encode(errors="replace").decode()
            if named and isinstance(named, str)
            else queue[0],
            priority=queue[1],
            fields=dict(kwargs),
            previous=list(args),
            garbled=FAULT_FIELD in kwargs,
            fault=kwargs.get(FAULT_FIELD),
            envelope={name: value for name in _ENVELOPE if (value := request.get(name)) is not None},
        )

    @classmethod
    def from_message(cls, message: Message, queue: tuple[str, Priority]) -> Self:
        return cls.from_request(message.task, queue, *message.arguments, message.headers | message.embedded)
