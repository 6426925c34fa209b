"""Every setting, with its default."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import platformdirs
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializeAsAny,
    StringConstraints,
    field_validator,
    model_validator,
)

from speechfleet.contract.errors import SettingsError
from speechfleet.contract.fields import Count, Device, Duration, Section
from speechfleet.contract.keys import UNNAMED, Caller, KeySettings, Secret, WebhookSettings, key_digest
from speechfleet.contract.kinds import BUILT_IN_UNITS, KINDS, read_unit
from speechfleet.contract.limits import MAX_AUDIO_BYTES, MAX_GATEWAY_PROCESSES
from speechfleet.contract.names import UNIT_NAME, find_unit, is_loopback, suggest
from speechfleet.contract.redis_address import read_address
from speechfleet.contract.sizes import Size, parse_size
from speechfleet.contract.units import UnitSettings


def _redis_url(url: str) -> str:
    url = url.strip()
    read_address(url)
    return url


def _gateway_url(url: str) -> str:
    """A trailing `/v1` is dropped, so that the address given to OpenAI's clients works here too."""
    url = url.strip().rstrip("/").removesuffix("/v1")
    if not (
        re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", url)
        and urlsplit(url).hostname
        and urlsplit(url).port != 0
    ):
        raise ValueError("must be like https://speech.example, with no user, password or query")
    return url


_AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
GatewayUrl = Annotated[str, AfterValidator(_gateway_url)]
RedisUrl = Annotated[str, AfterValidator(_redis_url)]
UnitOfAnyKind = Annotated[SerializeAsAny[UnitSettings], BeforeValidator(read_unit)]
SizeOrAuto = Annotated[
    int | Literal["auto"], BeforeValidator(lambda value: value if value == "auto" else parse_size(value))
]


class ResidencySettings(Section):
    coload: bool = True
    idle_seconds: Duration = 180
    sweep_seconds: Duration = 10
    max_units: Count = 3
    max_bytes: Size = 0
    min_free_bytes: SizeOrAuto = "auto"


class SpeakerCacheSettings(Section):
    max_bytes: Size = 512 * 2**20


class AdmissionSettings(Section):
    enabled: bool = True
    timeout_seconds: Duration = 30
    max_active: Count = 0
    max_backlog: Count = 0
    max_preparing: Count = 0
    max_ready: Count = 0
    max_decoding: Count = 0
    max_finalizing: Count = 0


class ArbiterSettings(Section):
    max_wait_seconds: Duration = 30
    decode_burst: Count = 4
    prepare_aging_ms: Duration = 10
    finalize_aging_ms: Duration = 10


class RetentionSettings(Section):
    job_days: float = Field(default=7, ge=0, le=36_500)

    @property
    def job_seconds(self) -> int:
        """How long an ended job is kept. Zero means for ever."""
        return max(1, round(self.job_days * 86_400)) if self.job_days else 0


class GatewaySettings(WebhookSettings):
    """The webhook settings here are for callers with no named key. A named key has its own."""

    host: str = "127.0.0.1"
    port: int = Field(default=8470, ge=0, le=65_535)
    processes: int = Field(default=1, ge=1, le=MAX_GATEWAY_PROCESSES)
    tls_certificate: Path | None = None
    tls_key: Path | None = None
    api_keys: list[Secret] = Field(default=[], repr=False)
    keys: dict[str, KeySettings] = Field(default={})
    max_upload_bytes: Size = MAX_AUDIO_BYTES
    session_idle_seconds: Duration = 120
    flower_url: Annotated[str, StringConstraints(pattern=r"^(https?://\S+)?$")] = ""
    voice_aliases: dict[str, Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]] = Field(
        default={}
    )

    @field_validator("max_upload_bytes")
    @classmethod
    def _within_limit(cls, size: int) -> int:
        return min(size or MAX_AUDIO_BYTES, MAX_AUDIO_BYTES)

    @model_validator(mode="after")
    def _whole_tls(self) -> Self:
        if (self.tls_certificate is None) != (self.tls_key is None):
            raise ValueError("tls_certificate and tls_key go together; set both or neither")
        return self

    @model_validator(mode="after")
    def _distinct_keys(self) -> Self:
        taken = dict.fromkeys(map(key_digest, self.api_keys), "api_keys")
        for name, named in self.keys.items():
            if not re.fullmatch(UNIT_NAME, name) or len(name) > 64:
                raise ValueError(
                    f"{name!r} is no key's name; use up to 64 letters and digits, joined by - or _"
                )
            if named.digest in taken:
                raise ValueError(f"keys.{name} has the same value as {taken[named.digest]}")
            taken[named.digest] = f"keys.{name}"
        return self

    @property
    def callers(self) -> dict[bytes, Caller]:
        """The caller that each API key stands for, by the key's digest."""
        named = {each.digest: Caller(name, each.admin, each) for name, each in self.keys.items()}
        return dict.fromkeys(map(key_digest, self.api_keys), UNNAMED) | named

    @property
    def sends_webhooks(self) -> bool:
        return any(each.webhook_prefixes for each in (self, *self.keys.values()))

    def webhooks_of(self, owner: str | None) -> WebhookSettings:
        """The webhook settings for a key's jobs. A key that has since been removed has none."""
        return self.keys.get(owner, WebhookSettings()) if owner else self

    def check_exposure(self) -> None:
        if not (self.callers or is_loopback(self.host)):
            message = f"The gateway on {self.host!r} needs keys. Set gateway.keys, or listen on 127.0.0.1."
            raise SettingsError("invalid_settings", message)


class Settings(Section):
    redis_url: RedisUrl | None = Field(default=None, repr=False)
    result_url: RedisUrl | None = Field(default=None, repr=False)
    gateway_url: GatewayUrl | None = None
    api_key: Annotated[Secret, StringConstraints(pattern=r"^[^\x00-\x1f\x7f]*$")] | None = Field(
        default=None, repr=False
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _AnyCase] = "info"
    log_format: Annotated[Literal["text", "json"], _AnyCase] = "text"
    data_dir: Path = Field(default_factory=lambda: platformdirs.user_data_path("speechfleet"))
    storage_url: str | None = None
    device: Device = "auto"
    threads: Count = 0
    job_processes: Annotated[int, Field(ge=0, le=256)] | Literal["auto"] = "auto"
    input_roots: list[Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]] = Field(
        default=[]
    )
    residency: ResidencySettings = ResidencySettings()
    speaker_cache: SpeakerCacheSettings = SpeakerCacheSettings()
    admission: AdmissionSettings = AdmissionSettings()
    arbiter: ArbiterSettings = ArbiterSettings()
    retention: RetentionSettings = RetentionSettings()
    gateway: GatewaySettings = GatewaySettings()
    units: dict[str, UnitOfAnyKind] = Field(default={}, validate_default=True)

    @field_validator("redis_url", "result_url", "storage_url", "gateway_url", "api_key", mode="before")
    @classmethod
    def _blank_is_unset(cls, value: Any) -> Any:
        return None if isinstance(value, str) and not value.strip() else value

    @field_validator("data_dir", mode="before")
    @classmethod
    def _not_blank(cls, value: Any) -> Any:
        if isinstance(value, str) and not value.strip():
            raise ValueError("is blank; name a folder, or leave it out")
        return value

    @field_validator("units", mode="before")
    @classmethod
    def _merge_with_built_in(cls, tables: Any) -> Any:
        if not isinstance(tables, dict):
            return tables
        units: dict[str, Any] = dict(BUILT_IN_UNITS)
        for name, table in tables.items():
            if not re.fullmatch(UNIT_NAME, name) or len(name) > 64:
                raise ValueError(
                    f"{name!r} is no unit name; use up to 64 letters and digits, joined by - or _"
                )
            built_in = find_unit(name, BUILT_IN_UNITS)
            if built_in and isinstance(table, dict):
                base = BUILT_IN_UNITS[built_in]
                kind = KINDS.get(str(table.get("kind", base["kind"])))
                own = kind.settings.model_fields if kind else {}
                table = {key: value for key, value in base.items() if key == "kind" or key in own} | table
            if isinstance(table, dict) and "kind" not in table:
                hint = suggest(name, BUILT_IN_UNITS, 0.6) or f": {', '.join(KINDS)}"
                raise ValueError(f"{name!r} is not a built-in unit, so it needs a kind{hint}")
            units[built_in or name] = table
        return units

    @property
    def models_dir(self) -> Path:
        """The cache of converted models. It can be deleted, since a load converts them again."""
        return self.data_dir / "models"

    @property
    def storage(self) -> str:
        return self.storage_url or str(self.data_dir / "storage")
