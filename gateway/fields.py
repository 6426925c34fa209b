"""A job's own fields and options on OpenAI's routes, and naming those that have no effect.

Callers of those routes send fields that are meant for other servers. So one that can't be used is a warning.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote
from uuid import UUID

from pydantic import BaseModel, Field
from starlette.requests import HTTPConnection

from speechfleet.client.options import Options
from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_WAIT_SECONDS
from speechfleet.contract.names import suggest
from speechfleet.contract.requests import Priority, Request
from speechfleet.contract.results import JobWarning
from speechfleet.contract.string_fields import decode_form_values
from speechfleet.gateway.bodies import parse
from speechfleet.gateway.calls import caller_of, settings_of
from speechfleet.gateway.errors import refusal
from speechfleet.gateway.webhooks import is_listed

_MAX_NAMED, _MAX_NAME_CHARACTERS = 20, 40


class JobOptions(BaseModel):
    #: Unset, it is normal, or the highest that the key may have if that is lower.
    priority: Priority | None = None
    idempotency_key: str | None = None
    webhook: str | None = Field(default=None, max_length=2_000)
    admission_timeout: float | None = Field(default=None, ge=0, le=MAX_WAIT_SECONDS)

    def for_client(
        self, call: HTTPConnection, nonce: UUID | None = None, usual: Priority = "normal"
    ) -> Options:
        if self.webhook and not is_listed(self.webhook, settings_of(call)):
            raise refusal("webhook must lie under one of the gateway's webhook_prefixes.")
        options = Options(
            self.priority or caller_of(call).at_most(usual),
            self.idempotency_key or None,
            self.admission_timeout,
            nonce=str(nonce) if nonce else None,
            webhook=self.webhook or None,
        )
        options.check()
        return options


def read_query(call: HTTPConnection) -> dict[str, Any]:
    """A list is given as one value with commas, or by repeating its name."""
    given = [(name.removesuffix("[]"), value) for name, value in call.query_params.multi_items()]
    lists = {name: [value for other, value in given if other == name] for name in ("keywords", "redact")}
    return decode_form_values(dict(given)) | {
        name: ",".join(values) for name, values in lists.items() if values
    }


def one_language(language: str | None, languages: Sequence[str]) -> str | None:
    """OpenAI's `languages` counts only where it leaves no choice."""
    return language or (languages[0] if len(languages) == 1 else None)


@dataclass
class Ignored:
    """The fields of a request that have no effect, each with the reason."""

    reasons: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, reason: str) -> None:
        if len(self.reasons) < _MAX_NAMED:
            self.reasons[name[:_MAX_NAME_CHARACTERS].encode(errors="replace").decode()] = reason

    def add_unknown(self, names: Collection[str], known: Collection[str] = ()) -> None:
        for name in list(names)[:_MAX_NAMED]:
            hint = suggest(name[:_MAX_NAME_CHARACTERS], known, 0.8) or "."
            self.add(name, f"this route has no use for it{hint}")

    @property
    def warnings(self) -> list[JobWarning]:
        return [
            JobWarning(code="option_ignored", message=f"{name} had no effect: {reason}")
            for name, reason in self.reasons.items()
        ]

    @property
    def headers(self) -> dict[str, str]:
        """For an answer that is not JSON."""
        names = ",".join(quote(name, safe="") for name in self.reasons)
        return (
            {"X-Speechfleet-Warnings": "option_ignored", "X-Speechfleet-Ignored": names}
            if self.reasons
            else {}
        )


@dataclass
class JobAsked:
    fields: dict[str, Any]
    options: Options
    ignored: Ignored


def read_job(
    call: HTTPConnection,
    kind: type[Request],
    fields: Mapping[str, Any],
    asked: BaseModel,
    *,
    only: Collection[str] | None = None,
    priority: Priority = "normal",
) -> JobAsked:
    """Lay the fields that a route's own model lacks over the request's `fields`, as far as they can be used.

    `only` names those that the route can honour, if not all.
    """
    kind.parse(taken := dict(fields))
    known = (kind.model_fields.keys() - {"audio"} | JobOptions.model_fields.keys()) if only is None else only
    extra, ignored, options = asked.model_extra or {}, Ignored(), dict[str, Any]()
    ignored.add_unknown([name for name in extra if name not in known], [*known, *type(asked).model_fields])
    for name, value in ((name, value) for name, value in extra.items() if name in known):
        try:
            if name in JobOptions.model_fields:
                parse(JobOptions, {name: value}).for_client(call)
                options[name] = value
                continue
            value = getattr(kind.parse(taken | {name: value}), name)
            if taken.get(name) and taken[name] != value:
                raise refusal("another of the request's fields has decided it.")
            taken[name] = value
        except FleetError as error:
            if name == "redact":  # The answer would have the words that the caller must not get.
                raise
            ignored.add(name, error.message)
    return JobAsked(taken, parse(JobOptions, options).for_client(call, usual=priority), ignored)
