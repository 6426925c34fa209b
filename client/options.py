"""A job's options, which say how it is sent and are not part of its request, and how a job gets its id."""

import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from speechfleet.contract.errors import FleetError
from speechfleet.contract.keys import PRIORITY_ORDER
from speechfleet.contract.limits import MAX_KEY_CHARACTERS
from speechfleet.contract.requests import Priority, Request

#: A Celery signature, or a list of them.
Callbacks = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None

#: Stands in for the audio's URL, since a request is validated before its audio is uploaded.
AUDIO_PLACEHOLDER = "not copied yet"
#: The UUIDv5 namespace of job ids. A job's id is derived from its idempotency key, so keys need no storage of their
#: own, and a key is remembered for as long as its job's record exists.
_JOB_ID_NAMESPACE = uuid.UUID("6f1d0c0e-5a53-4c7b-9a55-0d5b3e7c41a2")


@dataclass(frozen=True)
class SubmitOptions:
    priority: Priority = "normal"
    idempotency_key: str | None = None
    admission_timeout: float | None = None
    link: Callbacks = None
    link_error: Callbacks = None
    #: A UUID from which the job's id is derived, which makes resending safe. Unlike with an idempotency key, a second
    #: request with the same nonce is not compared with the first.
    nonce: str | None = None
    #: A batch resends refused jobs by itself, so its refusals are left out of the metrics.
    is_from_batch: bool = False
    #: Whether the workers read the audio from its original location, with no copy in storage.
    in_place: bool = False
    webhook: str | None = None
    #: As in `JobSpec`: the options of a webhook in another protocol's form.
    webhook_format: dict[str, Any] | None = None
    #: Reference recordings of speakers who are not enrolled, by speaker name.
    references: Mapping[str, bytes] = field(default_factory=dict)
    #: Whether the job counts towards its key's usage.
    is_metered: bool = True
    #: Whether the copy of the audio must survive a power cut. A live session would not, so its jobs skip the fsync.
    is_durable: bool = True

    def check(self) -> None:
        check_priority(self.priority)
        key, timeout = self.idempotency_key, self.admission_timeout
        if not (key is None or (isinstance(key, str) and key.strip() and len(key) <= MAX_KEY_CHARACTERS)):
            raise FleetError(
                "invalid_request", f"idempotency_key must be text of 1 to {MAX_KEY_CHARACTERS:,} characters."
            )
        if not (timeout is None or (isinstance(timeout, int | float) and timeout >= 0)):
            raise FleetError(
                "invalid_request", f"admission_timeout must be 0 or more seconds, not {timeout!r}."
            )

    @property
    def is_idempotent(self) -> bool:
        """Whether resending gives the same job, so that a caller who never got the job's id can still find it."""
        return bool(self.idempotency_key or self.nonce)

    def job_id(self, owner: str | None) -> str:
        """The owner's name is hashed into a derived id, so that no API key can choose the id of another's job."""
        if self.idempotency_key is not None:
            key = [owner, self.idempotency_key] if owner else self.idempotency_key
            return str(uuid.uuid5(_JOB_ID_NAMESPACE, json.dumps(key)))
        if self.nonce and owner:
            return str(uuid.uuid5(_JOB_ID_NAMESPACE, json.dumps({owner: self.nonce})))
        return self.nonce or str(uuid.uuid4())


#: The options that `Fleet`'s job methods take. The other options are for batches and the gateway.
PUBLIC_OPTION_DEFAULTS = {
    name: getattr(SubmitOptions, name)
    for name in ("priority", "idempotency_key", "admission_timeout", "link", "link_error")
}


def split_arguments(
    request_type: type[Request], arguments: Mapping[str, Any]
) -> tuple[dict[str, Any], SubmitOptions, Any]:
    """Split a job method's arguments into the request's fields, the job's options and the audio."""
    fields = {name: value for name, value in arguments.items() if name not in PUBLIC_OPTION_DEFAULTS}
    options = SubmitOptions(**{name: arguments[name] for name in arguments.keys() & PUBLIC_OPTION_DEFAULTS})
    if "audio" in request_type.model_fields:
        return fields | {"audio": AUDIO_PLACEHOLDER}, options, fields["audio"]
    return fields, options, None


def check_priority(priority: str) -> Priority:
    if priority not in PRIORITY_ORDER:
        raise FleetError("invalid_request", f"priority must be high, normal or low, not {priority!r}.")
    return priority
