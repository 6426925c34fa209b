"""Every setting, with its default."""

import base64
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import platformdirs
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    field_validator,
    model_validator,
)

from speechfleet.contract.errors import SettingsError
from speechfleet.contract.generation import CachePolicy
from speechfleet.contract.limits import MAX_AUDIO_BYTES, MAX_NEW_TOKENS
from speechfleet.contract.names import UNIT_NAME, find_unit, is_loopback, suggest
from speechfleet.contract.redis_address import read_address
from speechfleet.contract.sizes import Size, parse_size

BUILT_IN_UNITS: dict[str, dict[str, Any]] = {
    "asr": {"kind": "whisper", "model": "openai/whisper-small"},
    "asr-fast": {"kind": "whisper", "model": "openai/whisper-base"},
    "asr-large": {"kind": "whisper", "model": "openai/whisper-large-v3-turbo"},
    "align": {"kind": "ctc", "model": "facebook/wav2vec2-base-960h"},
    "diarize": {"kind": "diarize"},
    "tts": {
        "kind": "piper",
        "model": "rhasspy/piper-voices",
        "voices": ["en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high"],
    },
    "clone": {"kind": "clone", "model": "eustlb/pocket-tts"},
    "llm": {"kind": "llm", "model": "Qwen/Qwen3-1.7B"},
}
#: The keys of a unit's table that only some kinds read.
_KEYS_BY_KIND = {
    "whisper": ("model", "revision", "engine", "window_seconds", "short_windows"),
    "transformers": ("model", "revision", "window_seconds"),
    "ctc": ("model", "revision", "window_seconds", "language"),
    "diarize": ("segmentation", "embedding", "same_speaker", "same_voice"),
    "piper": ("model", "revision", "voices"),
    "clone": ("model", "revision", "language"),
    "llm": (
        "model",
        "revision",
        "dtype",
        "cache_policy",
        "prefer_cache",
        "max_new_tokens",
        "oom_retry_tokens",
        "context_hard_cap",
    ),
    "function": ("loader", "options"),
}
_REQUIRED_KEYS = ("model", "voices", "loader", "segmentation", "embedding")


def _device(device: str) -> str:
    device = device.strip().lower()
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
        raise ValueError(f"{device!r} is not a device; use auto, cpu, cuda, cuda:1 or mps")
    return device


def _redis_url(url: str) -> str:
    url = url.strip()
    read_address(url)
    return url


Device = Annotated[str, AfterValidator(_device)]
RedisUrl = Annotated[str, AfterValidator(_redis_url)]
Count = Annotated[int, Field(ge=0)]
Duration = Annotated[float, Field(ge=0, le=1e9)]
SizeOrAuto = Annotated[
    int | Literal["auto"], BeforeValidator(lambda value: value if value == "auto" else parse_size(value))
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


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
        """Zero keeps jobs for ever."""
        return max(1, round(self.job_days * 86_400)) if self.job_days else 0


class GatewaySettings(Section):
    host: str = "127.0.0.1"
    port: int = Field(default=8470, ge=0, le=65_535)
    api_keys: list[Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]] = Field(
        default=[], repr=False
    )
    max_upload_bytes: Size = MAX_AUDIO_BYTES
    webhook_prefixes: list[
        Annotated[str, StringConstraints(pattern=r"^https?://[^\s/@?#]+(/[^\s?#]*)?$")]
    ] = []
    webhook_secret: str = Field(default="", repr=False)

    @field_validator("max_upload_bytes")
    @classmethod
    def _within_limit(cls, size: int) -> int:
        return min(size or MAX_AUDIO_BYTES, MAX_AUDIO_BYTES)

    @model_validator(mode="after")
    def _can_sign(self) -> Self:
        if self.webhook_prefixes and not self.webhook_key:
            raise ValueError("webhook_prefixes needs a webhook_secret to sign with")
        return self

    @property
    def webhook_key(self) -> bytes:
        """The libraries that check a signature write their keys as `whsec_` and base 64."""
        secret = self.webhook_secret
        return base64.b64decode(f"{secret[6:]}==") if secret.startswith("whsec_") else secret.encode()

    def check_exposure(self) -> None:
        if not (self.api_keys or is_loopback(self.host)):
            message = (
                f"The gateway on {self.host!r} needs keys. Set gateway.api_keys, or listen on 127.0.0.1."
            )
            raise SettingsError("invalid_settings", message)


class UnitSettings(Section):
    kind: str
    device: Device | None = None
    pin: bool = False
    min_warm: Count = 0
    idle_seconds: Duration | None = None
    when_full: Literal["wait", "cpu", "fail"] = "wait"
    time_limit_seconds: Duration | None = None
    load_limit_seconds: Duration = 3600

    model: str = ""
    revision: str | None = None
    engine: Literal["auto", "onnxruntime", "ctranslate2"] = "auto"
    window_seconds: float = Field(default=20, ge=5, le=30)
    short_windows: bool | None = None
    voices: list[Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^\w[\w.-]*$")]] = []
    language: Annotated[str, StringConstraints(to_lower=True, pattern=r"^[A-Za-z]{2,3}(-\w+)*$")] = "en-us"

    segmentation: str = "onnx-community/pyannote-segmentation-3.0"
    embedding: str = "resemblyzer"
    same_speaker: float | None = Field(default=None, gt=0, le=1)
    same_voice: float | None = Field(default=None, gt=0, le=1)

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    cache_policy: CachePolicy = "adaptive"
    prefer_cache: bool = True
    max_new_tokens: int = Field(default=128, ge=1, le=MAX_NEW_TOKENS)
    oom_retry_tokens: Count = 32
    context_hard_cap: Count = 16_000

    loader: str = ""
    options: dict[str, Any] = Field(default={}, repr=False)

    @field_validator("kind")
    @classmethod
    def _known(cls, kind: str) -> str:
        if kind not in _KEYS_BY_KIND:
            raise ValueError(
                f"{kind!r} is not one of {', '.join(_KEYS_BY_KIND)}{suggest(kind, _KEYS_BY_KIND, 0.6)}"
            )
        return kind

    @model_validator(mode="after")
    def _fits_kind(self) -> Self:
        own = _KEYS_BY_KIND[self.kind]
        for key in sorted(self.model_fields_set):
            if key not in own and any(key in keys for keys in _KEYS_BY_KIND.values()):
                raise ValueError(f"a {self.kind} unit has no {key!r}")
        for key in _REQUIRED_KEYS:
            if key in own and not getattr(self, key):
                raise ValueError(f"a {self.kind} unit needs {'' if key == 'voices' else 'a '}{key!r}")
        if self.loader and not re.fullmatch(r"[\w.]+:[\w.]+", self.loader):
            raise ValueError(f"the loader must look like 'my_package.module:load', not {self.loader!r}")
        if "device" in self.options:
            raise ValueError("set 'device' on the unit itself, not in its options")
        return self


class Settings(Section):
    redis_url: RedisUrl | None = Field(default=None, repr=False)
    result_url: RedisUrl | None = Field(default=None, repr=False)
    data_dir: Path = Field(default_factory=lambda: platformdirs.user_data_path("speechfleet"))
    storage_url: str | None = None
    device: Device = "auto"
    threads: Count = 0
    input_roots: list[Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]] = []
    residency: ResidencySettings = ResidencySettings()
    speaker_cache: SpeakerCacheSettings = SpeakerCacheSettings()
    admission: AdmissionSettings = AdmissionSettings()
    arbiter: ArbiterSettings = ArbiterSettings()
    retention: RetentionSettings = RetentionSettings()
    gateway: GatewaySettings = GatewaySettings()
    units: dict[str, UnitSettings] = Field(default={}, validate_default=True)

    @field_validator("redis_url", "result_url", "storage_url", mode="before")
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
    def _over_built_in(cls, tables: Any) -> Any:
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
                own = _KEYS_BY_KIND.get(str(table.get("kind", base["kind"])), ())
                table = {key: value for key, value in base.items() if key == "kind" or key in own} | table
            if isinstance(table, dict) and "kind" not in table:
                hint = suggest(name, BUILT_IN_UNITS, 0.6) or f": {', '.join(_KEYS_BY_KIND)}"
                raise ValueError(f"{name!r} is not a built-in unit, so it needs a kind{hint}")
            units[built_in or name] = table
        return units

    @property
    def storage(self) -> str:
        return self.storage_url or str(self.data_dir / "storage")
