"""What a producer asked for, from the client or from a bare Celery message."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

from kombu.utils import json as celery_json
from pydantic import BaseModel

from speechfleet.contract.chains import chained_audio, parse_chained
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import (
    REQUESTS,
    SPEAKER_FIELDS,
    AudioRequest,
    CallRequest,
    DiarizeRequest,
    Priority,
    TranscribeRequest,
)
from speechfleet.contract.urls import shown_name
from speechfleet.store.jobs.messages import FAULT_FIELD, QueueMessage

#: The fields of a Celery request that a spec keeps, so that a resent job still has its callbacks, chain and group.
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


#: A field that some stored specs have but no request accepts. It is dropped on reading, so that they stay valid.
_STORED_MARKER = "speechfleet_owner"


class JobSpec(BaseModel):
    """A job's request, stored unchecked. The worker that runs the job validates it."""

    task: str
    unit: str
    priority: Priority
    #: The request's options, which are the task's keyword arguments.
    fields: dict[str, Any] = {}
    #: The task's positional arguments. In a Celery chain, they hold the previous task's result.
    previous: list[Any] = []
    #: The message's callbacks, chain and chord, by the names that Celery's request gives them.
    envelope: dict[str, Any] = {}
    #: The client's copy of the audio, which the job owns.
    upload: str | None = None
    #: What the producer called that audio, as `shown_name` gives it.
    upload_name: str | None = None
    #: Whether the job's message was malformed, or held arguments that are not plain JSON.
    garbled: bool = False
    #: What is wrong with the message, if that is known.
    fault: str | None = None
    #: Whether a client has validated the request. If so, a field that a worker doesn't know is from a newer release.
    checked: bool = False
    #: A digest of the request and its audio, for a job with an idempotency key.
    digest: str | None = None
    #: The URL that a gateway calls when the job ends.
    webhook: str | None = None
    #: For a webhook in another protocol's form: that form's options, by the protocol's name. Only a gateway reads them.
    webhook_format: dict[str, Any] | None = None
    #: The name of the key that sent the job.
    owner: str | None = None
    #: Voices that exist for this job alone: the URL of each one's reference recording, by name.
    references: dict[str, str] | None = None
    #: The job's folder in storage, if files such as those recordings are put there before the job runs.
    folder: str | None = None
    #: Whether the job and its audio count as usage. A dictation's jobs don't, since its utterances are counted instead.
    is_metered: bool = True
    #: The audio that the job is expected to take or make, if its key has a daily quota.
    reserved_seconds: int | None = None

    @cached_property
    def first_unit(self) -> str:
        """The unit that runs first. That is `unit`, except for a transcript with speakers, which is diarized first."""
        if self.task == TranscribeRequest.task and any(map(self.fields.get, ("diarize", *SPEAKER_FIELDS))):
            with suppress(FleetError):  # An invalid request goes to its own unit, which fails it.
                if parse_chained(TranscribeRequest, self.fields, self.previous).diarization:
                    return DiarizeRequest.default_unit or ""
        return self.unit

    @property
    def file(self) -> str | None:
        """The name of the job's recording, or None if it has none."""
        if not issubclass(REQUESTS.get(self.task, CallRequest), AudioRequest):
            return None
        if self.upload:
            return self.upload_name or self.upload.rpartition("/")[2]
        audio = chained_audio(self.fields, self.previous)
        return shown_name(audio) if isinstance(audio, str) else None

    @property
    def checked_steps(self) -> list[dict[str, Any]]:
        """The steps of `then`, if a client has checked them."""
        steps: list[dict[str, Any]] = self.fields.get("then", []) if self.checked else []
        return steps

    @property
    def step_tasks(self) -> list[str]:
        """The task of each step of `then`. Empty if the steps are invalid, which fails the job."""
        with suppress(FleetError, KeyError):
            return [step["task"] for step in CallRequest.parse({"then": self.fields["then"]}).then]
        return []

    @property
    def redacts(self) -> bool:
        """Whether the job or any of its steps has `redact`, even if the request is invalid."""
        then = self.fields.get("then")
        steps = then if isinstance(then, list) else [then]
        return any(isinstance(fields, dict) and fields.get("redact") for fields in (self.fields, *steps))

    @property
    def has_audio(self) -> bool:
        """Whether the job or any of its steps takes or makes audio."""
        return any(REQUESTS[task].has_audio for task in (self.task, *self.step_tasks) if task in REQUESTS)

    def dump(self) -> str:
        """The spec as JSON. Only `envelope` uses Celery's JSON, which would misread user data with its type markers."""
        values = {name: getattr(self, name) for name in type(self).model_fields}
        stored = {name: value for name, value in values.items() if value is not None}
        stored["envelope"] = celery_json.dumps(self.envelope)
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
        """The spec of a Celery task. `queue` is the unit and priority it was sent to, and a `unit` in `kwargs` wins."""
        unit, priority = queue
        named = kwargs.get("unit")
        if named and isinstance(named, str):
            unit = named[:64].encode(errors="replace").decode()
        return cls(
            task=task,
            unit=unit,
            priority=priority,
            fields=dict(kwargs),
            previous=list(args),
            garbled=FAULT_FIELD in kwargs,
            fault=kwargs.get(FAULT_FIELD),
            envelope={name: request[name] for name in _ENVELOPE if request.get(name) is not None},
        )

    @classmethod
    def from_message(cls, message: QueueMessage, queue: tuple[str, Priority]) -> Self:
        return cls.from_request(message.task, queue, *message.arguments, message.headers | message.embedded)
