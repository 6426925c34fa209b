"""Reading a job's fields and options from a request, and reporting the fields that have no effect.

Clients of OpenAI's API often send fields that are meant for other servers, so an unusable field is only a warning.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote
from uuid import UUID

from pydantic import BaseModel, Field
from starlette.requests import HTTPConnection

from speechfleet.client.options import SubmitOptions
from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_WAIT_SECONDS
from speechfleet.contract.names import suggest
from speechfleet.contract.requests import Priority, Request
from speechfleet.contract.results import JobWarning
from speechfleet.contract.string_fields import decode_form_values
from speechfleet.gateway.bodies import validate
from speechfleet.gateway.context import caller_of, settings_of
from speechfleet.gateway.errors import invalid_request
from speechfleet.gateway.redaction_guard import find_redaction_field, refuse_stray_redaction
from speechfleet.gateway.webhooks import is_allowed_url

#: Ignored fields are named in a response header, so both their number and their length are bounded.
_MAX_IGNORED_FIELDS = 20
_MAX_FIELD_NAME_CHARACTERS = 40
MAX_WEBHOOK_CHARACTERS = 2_000


class JobOptions(BaseModel):
    #: A job with no priority gets its route's default, or the highest that its key allows if that is lower.
    priority: Priority | None = None
    idempotency_key: str | None = None
    webhook: str | None = Field(default=None, max_length=MAX_WEBHOOK_CHARACTERS)
    admission_timeout: float | None = Field(default=None, ge=0, le=MAX_WAIT_SECONDS)

    def for_client(
        self, connection: HTTPConnection, nonce: UUID | None = None, default_priority: Priority = "normal"
    ) -> SubmitOptions:
        if self.webhook:
            check_webhook(connection, self.webhook, "webhook")
        options = SubmitOptions(
            priority=self.priority or caller_of(connection).at_most(default_priority),
            idempotency_key=self.idempotency_key or None,
            admission_timeout=self.admission_timeout,
            nonce=str(nonce) if nonce else None,
            webhook=self.webhook or None,
        )
        options.check()
        return options


def check_webhook(connection: HTTPConnection, url: str, field_name: str) -> None:
    owner = caller_of(connection).name
    if not is_allowed_url(url, settings_of(connection).webhooks_of(owner)):
        whose = f"the key {owner}" if owner else "the gateway"
        raise invalid_request(f"{field_name} must lie under one of the webhook_prefixes of {whose}.")


@dataclass
class IgnoredFields:
    """The fields of a request that have no effect, each with the reason."""

    reasons: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, reason: str) -> None:
        if len(self.reasons) < _MAX_IGNORED_FIELDS:
            # A JSON key may hold a lone surrogate, which no response could encode.
            name = name[:_MAX_FIELD_NAME_CHARACTERS].encode(errors="replace").decode()
            self.reasons[name] = reason

    def add_unknown(self, fields: Mapping[str, Any], known: Collection[str] = ()) -> None:
        refuse_stray_redaction(fields)
        for name in list(fields)[:_MAX_IGNORED_FIELDS]:
            hint = suggest(name[:_MAX_FIELD_NAME_CHARACTERS], known, 0.8) or "."
            self.add(name, f"this route has no use for it{hint}")

    @property
    def warnings(self) -> list[JobWarning]:
        return [
            JobWarning(code="option_ignored", message=f"{name} had no effect: {reason}")
            for name, reason in self.reasons.items()
        ]

    @property
    def json_fields(self) -> dict[str, Any]:
        """The `warnings` field of a JSON response, or nothing if no field was ignored."""
        if not self.reasons:
            return {}
        return {"warnings": [warning.model_dump() for warning in self.warnings]}

    @property
    def headers(self) -> dict[str, str]:
        """The headers that name the ignored fields, since a body of audio or plain text can't hold warnings."""
        if not self.reasons:
            return {}
        names = ",".join(quote(name, safe="") for name in self.reasons)
        return {"X-Speechfleet-Warnings": "option_ignored", "X-Speechfleet-Ignored": names}


@dataclass
class JobDraft:
    """A job that has been read from a request and validated, but not yet sent."""

    schema: type[Request]
    fields: dict[str, Any]
    options: SubmitOptions
    ignored: IgnoredFields


def read_query(connection: HTTPConnection) -> dict[str, Any]:
    """A URL's query as job fields. A list may be one value with commas, or a repeated name."""
    pairs = [(name.removesuffix("[]"), value) for name, value in connection.query_params.multi_items()]
    fields = decode_form_values(dict(pairs))
    for list_name in ("keywords", "redact"):
        if values := [value for name, value in pairs if name == list_name]:
            fields[list_name] = ",".join(values)
    return fields


def draft_job(
    connection: HTTPConnection,
    schema: type[Request],
    route_fields: Mapping[str, Any],
    body: BaseModel,
    *,
    allowed_extras: Collection[str] | None = None,
    default_priority: Priority = "normal",
    ignored: IgnoredFields | None = None,
) -> JobDraft:
    """Combine `route_fields`, which the route has translated from its protocol, with the extras of `body`.

    An extra is a field that the body's model doesn't declare. It is used if it is a valid field or option of the job,
    and is otherwise added to `ignored`. `allowed_extras` narrows the names that may be used.
    """
    fields = dict(route_fields)
    schema.parse(fields)
    if allowed_extras is None:
        allowed_extras = (schema.model_fields.keys() - {"audio"}) | JobOptions.model_fields.keys()
    extras = body.model_extra or {}
    ignored = ignored or IgnoredFields()
    unknown = {name: value for name, value in extras.items() if name not in allowed_extras}
    ignored.add_unknown(unknown, known=[*allowed_extras, *type(body).model_fields])
    options: dict[str, Any] = {}
    for name, value in extras.items():
        if name not in allowed_extras:
            continue
        try:
            if name in JobOptions.model_fields:
                validate(JobOptions, {name: value}).for_client(connection)
                options[name] = value
            else:
                fields[name] = _validate_extra(schema, fields, name, value)
        except FleetError as error:
            # Ignoring a wrong `redact`, even a step's, would return the words that were to be hidden.
            if name in ("redact", "preceding_text") or find_redaction_field({name: value}):
                raise
            ignored.add(name, error.message)
    client_options = validate(JobOptions, options).for_client(connection, default_priority=default_priority)
    return JobDraft(schema, fields, client_options, ignored)


def _validate_extra(schema: type[Request], fields: dict[str, Any], name: str, value: Any) -> Any:
    value = getattr(schema.parse(fields | {name: value}), name)
    if fields.get(name) and fields[name] != value:
        raise invalid_request("another of the request's fields has decided it.")
    return value
