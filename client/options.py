"""What a job method takes beside its request's fields, and how a job gets its id."""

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
#: An idempotency key decides its job's id, so it lasts exactly as long as the record does.
_KEYED_IDS = uuid.UUID("6f1d0c0e-5a53-4c7b-9a55-0d5b3e7c41a2")


@dataclass(frozen=True)
class Options:
    priority: Priority = "normal"
    idempotency_key: str | None = None
    admission_timeout: float | None = None
    link: Callbacks = None
    link_error: Callbacks = None
    #: A UUID that decides the job's id. Sending the same one again does nothing, and the requests are not compared.
    nonce: str | None = None
    #: It is a batch's, which sends it again after a refusal, and has saved its id.
    is_of_batch: bool = False
    #: The audio is a location that the workers read, so it isn't copied.
    in_place: bool = False
    webhook: str | None = None
    #: Recordings of speakers that are not enrolled, by their names.
    references: Mapping[str, bytes] = field(default_factory=dict)
    is_metered: bool = True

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
    def can_be_found_again(self) -> bool:
        """Whether a caller who never gets the job's id can still find the job."""
        return bool(self.idempotency_key or self.nonce)

    def job_id(self, owner: str | None) -> str:
        """A named key's ids are made with its name, so no key can choose one that another may have."""
        if self.idempotency_key is not None:
            key = [owner, self.idempotency_key] if owner else self.idempotency_key
            return str(uuid.uuid5(_KEYED_IDS, json.dumps(key)))
        if self.nonce and owner:
            return str(uuid.uuid5(_KEYED_IDS, json.dumps({owner: self.nonce})))
        return self.nonce or str(uuid.uuid4())


#: The options that are public. The rest are for batches and the gateway.
OPTION_DEFAULTS = {
    name: getattr(Options, name)
    for name in ("priority", "idempotency_key", "admission_timeout", "link", "link_error")
}


def split_arguments(kind: type[Request], arguments: Mapping[str, Any]) -> tuple[dict[str, Any], Options, Any]:
    """A job method's arguments, as its request's fields, its options and its audio."""
    fields = {name: value for name, value in arguments.items() if name not in OPTION_DEFAULTS}
    options = Options(**{name: arguments[name] for name in arguments.keys() & OPTION_DEFAULTS})
    if "audio" in kind.model_fields:
        return fields | {"audio": AUDIO_PLACEHOLDER}, options, fields["audio"]
    return fields, options, None


def check_priority(priority: str) -> Priority:
    if priority not in PRIORITY_ORDER:
        raise FleetError("invalid_request", f"priority must be high, normal or low, not {priority!r}.")
    return priority
