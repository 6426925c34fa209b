"""The gateway's named API keys, their quotas, and the caller that a key stands for."""

import base64
import hashlib
from dataclasses import dataclass
from typing import Annotated, Self, get_args

from pydantic import Field, StringConstraints, model_validator

from speechfleet.contract.fields import Count, Section
from speechfleet.contract.requests import Priority

#: The priorities, from the most urgent to the least.
PRIORITY_ORDER: tuple[Priority, ...] = get_args(Priority)

Secret = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Sha256 = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^\s*[0-9a-fA-F]{64}\s*$")]
_HttpPrefix = Annotated[str, StringConstraints(pattern=r"^https?://[^\s/@?#]+(/[^\s?#]*)?$")]
_UrlPrefix = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^\s*\w+://[^\s/]")]


def key_digest(key: str | bytes) -> bytes:
    return hashlib.sha256(key.encode() if isinstance(key, str) else key).digest()


class Quotas(Section):
    """The limits on one API key. A limit of zero is off."""

    max_active: Count = 0
    max_sessions: Count = 0
    requests_per_minute: Count = 0
    audio_hours_per_day: float = Field(default=0, ge=0, le=1e9)
    max_priority: Priority = "high"

    @property
    def session_quota(self) -> str | None:
        """The name of the quota that bounds live sessions. `max_active` does too, since a session runs a job."""
        names = [name for name in ("max_sessions", "max_active") if getattr(self, name)]
        return min(names, key=lambda name: getattr(self, name), default=None)


class WebhookSettings(Section):
    """Where a caller's webhooks may go, and what signs them."""

    webhook_prefixes: list[_HttpPrefix] = Field(default=[])
    webhook_secret: str = Field(default="", repr=False)

    @model_validator(mode="after")
    def _can_sign(self) -> Self:
        if self.webhook_prefixes and not self.webhook_key:
            raise ValueError("webhook_prefixes needs a webhook_secret to sign with")
        return self

    @property
    def webhook_key(self) -> bytes:
        """The key that signs webhooks. Standard Webhooks libraries write a secret as `whsec_` and base 64."""
        secret = self.webhook_secret
        return base64.b64decode(f"{secret[6:]}==") if secret.startswith("whsec_") else secret.encode()


class KeySettings(Quotas, WebhookSettings):
    key: Secret | None = Field(default=None, repr=False)
    key_sha256: _Sha256 | None = Field(default=None, repr=False)
    admin: bool = False
    #: The URL prefixes that the key may name as audio. The workers' own `input_roots` must have them too.
    input_roots: list[_UrlPrefix] = Field(default=[])

    @model_validator(mode="after")
    def _has_one_secret(self) -> Self:
        if (self.key is None) == (self.key_sha256 is None):
            raise ValueError("needs either key or key_sha256")
        return self

    @property
    def digest(self) -> bytes:
        return key_digest(self.key) if self.key else bytes.fromhex(self.key_sha256 or "")


@dataclass(frozen=True)
class Caller:
    """Who sends a request. The default is an unnamed admin: a client that uses Redis directly, or one of `api_keys`."""

    #: The API key's name, which is recorded as the owner of the caller's jobs and voices.
    name: str | None = None
    is_admin: bool = True
    quotas: Quotas = Quotas()  # noqa: RUF009  (frozen)

    @property
    def scope(self) -> str | None:
        """The only owner whose jobs the caller may see. None for an admin, who sees all."""
        return None if self.is_admin else self.name

    def at_most(self, priority: Priority) -> Priority:
        """Lower a default priority to the highest that the caller's key allows."""
        return max(priority, self.quotas.max_priority, key=PRIORITY_ORDER.index)


UNNAMED = Caller()
