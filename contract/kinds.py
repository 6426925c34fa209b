"""Every kind of unit, each described once. Settings, `doctor`, `pull`, device choice and loading all read this."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, StringConstraints, field_validator

from speechfleet.contract import requests
from speechfleet.contract.fields import Count
from speechfleet.contract.generation import CachePolicy
from speechfleet.contract.languages import language_code
from speechfleet.contract.limits import MAX_NEW_TOKENS
from speechfleet.contract.names import suggest
from speechfleet.contract.pronunciations import Pronunciations
from speechfleet.contract.units import Kind, ModelSettings, UnitInfo, UnitSettings
from speechfleet.contract.voices import KOKORO_LOCALES

_Locale = Annotated[str, StringConstraints(to_lower=True, pattern=r"^[A-Za-z]{2,3}(-\w+)*$")]
_Language = Annotated[
    str, AfterValidator(lambda name: language_code(name) or name), Field(pattern="^[a-z]{2,3}$")
]
_TORCH = dict.fromkeys(("cpu", "cuda", "mps"), ("torch",))

WHISPER_LANGUAGES = re.findall(
    r"\w+",
    """af am ar as az ba be bg bn bo br bs ca cs cy da de el en es et eu fa fi fo fr gl gu ha haw he hi hr ht hu hy id
    is it ja jw ka kk km kn ko la lb ln lo lt lv mg mi mk ml mn mr ms mt my ne nl nn no oc pa pl ps pt ro ru sa sd si
    sk sl sn so sq sr su sv sw ta te tg th tk tl tr tt uk ur uz vi yi yo yue zh""",
)


class WhisperSettings(ModelSettings):
    engine: Literal["auto", "onnxruntime", "torch", "mlx"] = "auto"
    window_seconds: float = Field(default=20, ge=5, le=30)
    short_windows: bool = True

    @field_validator("engine", mode="before")
    @classmethod
    def _no_ctranslate2(cls, engine: object) -> object:
        if engine == "ctranslate2":
            raise ValueError(
                'there is no CTranslate2 engine. Write engine = "auto" or leave the key out, '
                "which runs torch on a GPU and ONNX Runtime on the CPU"
            )
        return engine

    def abilities(self) -> dict[str, Any]:
        is_english = re.fullmatch(r"(openai|distil-whisper)/[\w-]+\.en", self.model)
        is_distilled = re.fullmatch(r"openai/whisper-[\w-]+-turbo|distil-whisper/.+", self.model)
        translates = None
        if re.fullmatch(r"openai/whisper-(tiny|base|small|medium|large(-v\d)?)", self.model):
            translates = True
        elif is_english or is_distilled:
            translates = False
        return {"languages": ["en"] if is_english else WHISPER_LANGUAGES, "translates": translates}


_WHISPER = Kind(
    "whisper",
    WhisperSettings,
    [requests.TranscribeRequest],
    "whisper.model:WhisperModel",
    fetch="inspection:whisper",
    engines=_TORCH | {"cpu": ("onnxruntime", "torch", "mlx"), "mps": ("mlx", "torch")},
    converts=True,
    built_in={
        "asr": {"model": "openai/whisper-small"},
        "asr-fast": {"model": "openai/whisper-base"},
        "asr-large": {"model": "openai/whisper-large-v3-turbo"},
    },
)

_PARAKEET_V3 = "nvidia/parakeet-tdt-0.6b-v3"
PARAKEET_V3_LANGUAGES = re.findall(
    r"\w+", "bg cs da de el en es et fi fr hr hu it lt lv mt nl pl pt ro ru sk sl sv uk"
)


class ParakeetSettings(ModelSettings):
    engine: Literal["auto", "onnxruntime", "torch", "mlx"] = "auto"
    window_seconds: float = Field(default=40, ge=5, le=60)
    languages: list[_Language] = Field(default=[])
    precision: Literal["auto", "float32", "bfloat16", "float8"] = "auto"
    compile: Literal["auto"] | bool = "auto"

    def abilities(self) -> dict[str, Any]:
        known = PARAKEET_V3_LANGUAGES if self.model == _PARAKEET_V3 else None
        return {"languages": self.languages or known, "translates": False}


_PARAKEET = Kind(
    "parakeet",
    ParakeetSettings,
    [requests.TranscribeRequest],
    "parakeet.model:ParakeetModel",
    fetch="inspection:parakeet",
    engines=_TORCH | {"cpu": ("onnxruntime", "torch", "mlx"), "mps": ("mlx", "torch")},
    converts=True,
    built_in={"asr-parakeet": {"model": _PARAKEET_V3}},
)


class PipelineSettings(ModelSettings):
    window_seconds: float = Field(default=20, ge=5, le=60)

    def abilities(self) -> dict[str, Any]:
        return {"translates": False}


_TRANSFORMERS = Kind(
    "transformers",
    PipelineSettings,
    [requests.TranscribeRequest],
    "transformers_asr.model:PipelineModel",
    fetch="inspection:speech_model",
    engines=_TORCH,
)


class CtcSettings(ModelSettings):
    window_seconds: float = Field(default=20, ge=5, le=60)
    language: _Locale = "en-us"


_CTC = Kind(
    "ctc",
    CtcSettings,
    [requests.AlignRequest],
    "align.model:load_aligner",
    fetch="inspection:speech_model",
    engines=_TORCH,
    built_in={"align": {"model": "facebook/wav2vec2-base-960h"}},
)


class DiarizeSettings(UnitSettings):
    engine: Literal["auto", "onnxruntime", "torch"] = "auto"
    segmentation: str = Field(default="onnx-community/pyannote-segmentation-3.0", min_length=1)
    embedding: str = Field(default="resemblyzer", min_length=1)
    same_speaker: float | None = Field(default=None, gt=0, le=1)
    same_voice: float | None = Field(default=None, gt=0, le=1)

    @property
    def title(self) -> str:
        return f"{self.segmentation} with {self.embedding}"


_DIARIZE = Kind(
    "diarize",
    DiarizeSettings,
    [requests.DiarizeRequest],
    "diarize.model:DiarizeModel",
    fetch="diarize.model:fetch_models",
    engines={"cpu": ("onnxruntime", "torch"), "cuda": ("torch", "onnxruntime")},
    gpu_is_optional=True,
    converts=True,
    built_in={"diarize": {}},
)


class PiiSettings(ModelSettings):
    #: The kind of personal data that each of the model's labels stands for. By default, the labels' names tell.
    labels: dict[str, Literal["name", "address", "birth_date", "secret"]] = Field(default={})


_PII = Kind(
    "pii",
    PiiSettings,
    [requests.RedactRequest],
    "pii.model:PiiModel",
    fetch="inspection:token_classifier",
    engines=_TORCH,
    built_in={"pii": {"model": "openai/privacy-filter"}},
)


class SpeakingSettings(ModelSettings):
    pronunciations: Pronunciations = Field(default={})


class PiperSettings(SpeakingSettings):
    voices: list[Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^\w[\w.-]*$")]]

    @property
    def built_in_voices(self) -> Sequence[str]:
        return self.voices


_PIPER = Kind(
    "piper",
    PiperSettings,
    [requests.SpeakRequest],
    "piper.model:PiperModel",
    fetch="piper.model:fetch_voices",
    engines=dict.fromkeys(("cpu", "cuda"), ("onnxruntime",)),
    # Piper stays on the CPU by default, since the usual build of ONNX Runtime has no GPU support.
    default_device="cpu",
    extra="piper",
    built_in={
        "tts": {
            "model": "rhasspy/piper-voices",
            "voices": ["en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high"],
        }
    },
)


KOKORO_VOICES = re.findall(
    r"\w+",
    """af_heart af_alloy af_aoede af_bella af_jessica af_kore af_nicole af_nova af_river af_sarah af_sky am_adam am_echo
    am_eric am_fenrir am_liam am_michael am_onyx am_puck am_santa bf_alice bf_emma bf_isabella bf_lily bm_daniel
    bm_fable bm_george bm_lewis ef_dora em_alex em_santa ff_siwis hf_alpha hf_beta hm_omega hm_psi if_sara im_nicola
    pf_dora pm_alex pm_santa""",
)


class KokoroSettings(SpeakingSettings):
    voices_dir: Path | None = None
    compile: Literal["auto"] | bool = "auto"
    precision: Literal["auto", "float32", "float16", "bfloat16"] = "auto"

    @property
    def built_in_voices(self) -> Sequence[str]:
        """The voices in `voices_dir`, if that is set and can be read, and otherwise the model's stock voices."""
        found = []
        with suppress(OSError):
            found = [path.stem for path in self.voices_dir.glob("*.bin")] if self.voices_dir else []
        offered = [name for name in found if re.fullmatch(rf"[{''.join(KOKORO_LOCALES)}][fm]_\w+", name)]
        return sorted(offered, key=lambda name: (name != KOKORO_VOICES[0], name)) or KOKORO_VOICES

    def abilities(self) -> dict[str, Any]:
        return {"blends": True}


_KOKORO = Kind(
    "kokoro",
    KokoroSettings,
    [requests.SpeakRequest],
    "kokoro.model:KokoroModel",
    fetch="kokoro.files:fetch_files",
    engines=_TORCH,
    converts=True,
    extra="kokoro",
    built_in={"tts-kokoro": {"model": "onnx-community/Kokoro-82M-v1.0-ONNX"}},
)


class CloneSettings(SpeakingSettings):
    #: The audio codec's repository. It defaults to the one that the model's own configuration names.
    codec: str | None = Field(default=None, min_length=1)
    codec_revision: str | None = None
    language: _Locale = "en-us"


_CLONE = Kind(
    "clone",
    CloneSettings,
    [requests.SpeakRequest],
    "clone.model:CloneModel",
    fetch="clone.files:fetch_models",
    engines=_TORCH,
    built_in={"clone": {"model": "eustlb/pocket-tts"}},
)


class LlmSettings(ModelSettings):
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    cache_policy: CachePolicy = "adaptive"
    prefer_cache: bool = True
    max_new_tokens: int = Field(default=4096, ge=1, le=MAX_NEW_TOKENS)
    oom_retry_tokens: Count = 32
    context_hard_cap: Count = 16_000


_LLM = Kind(
    "llm",
    LlmSettings,
    [requests.GenerateRequest],
    "llm.model:LlmModel",
    fetch="inspection:chat_model",
    engines=_TORCH,
    built_in={"llm": {"model": "Qwen/Qwen3-1.7B"}},
)


class FunctionSettings(UnitSettings):
    loader: str
    options: dict[str, Any] = Field(default={}, repr=False)

    @field_validator("loader")
    @classmethod
    def _importable(cls, loader: str) -> str:
        if not re.fullmatch(r"[\w.]+:[\w.]+", loader):
            raise ValueError(f"the loader must look like 'my_package.module:load', not {loader!r}")
        return loader

    @field_validator("options")
    @classmethod
    def _no_device(cls, options: dict[str, Any]) -> dict[str, Any]:
        if "device" in options:
            raise ValueError("set 'device' on the unit itself, not in its options")
        return options

    @property
    def title(self) -> str:
        return self.loader


_FUNCTION = Kind(
    "function",
    FunctionSettings,
    [requests.CallRequest],
    "function.model:FunctionModel",
    fetch="function.model:find_loader",
)

KINDS = {
    kind.name: kind
    for kind in (
        _WHISPER,
        _PARAKEET,
        _TRANSFORMERS,
        _CTC,
        _DIARIZE,
        _PII,
        _PIPER,
        _KOKORO,
        _CLONE,
        _LLM,
        _FUNCTION,
    )
}
BUILT_IN_UNITS: dict[str, dict[str, Any]] = {
    name: {"kind": kind.name, **table} for kind in KINDS.values() for name, table in kind.built_in.items()
}


def unit_keys() -> dict[str, Any]:
    """The type of each key that a `[units.NAME]` table of any kind may have."""
    return {
        key: field.annotation for kind in KINDS.values() for key, field in kind.settings.model_fields.items()
    }


def read_unit(table: Any) -> UnitSettings:
    """Validate a `[units.NAME]` table as the settings of its kind. Raises ValueError."""
    if not isinstance(table, Mapping):
        return UnitSettings.model_validate(table)
    name = str(table.get("kind"))
    if (kind := KINDS.get(name)) is None:
        raise ValueError(f"the kind {name!r} is not one of {', '.join(KINDS)}{suggest(name, KINDS, 0.6)}")
    own = kind.settings.model_fields
    if unknown := table.keys() - own.keys():
        raise ValueError(f"a {name} unit has no {min(unknown)!r}")
    for key in own:
        if own[key].is_required() and not table.get(key):
            raise ValueError(f"a {name} unit needs {'' if key.endswith('s') else 'a '}{key!r}")
    return kind.settings.model_validate(table)


def describe_kind(name: str) -> UnitInfo:
    """What a producer can know of a unit from its kind alone, without its settings."""
    return UnitInfo(kind=name, tasks=[each.task for each in KINDS[name].tasks] if name in KINDS else [])


def describe_units(units: Mapping[str, UnitSettings]) -> dict[str, UnitInfo]:
    return {
        name: describe_kind(unit.kind).model_copy(update=unit.abilities()) for name, unit in units.items()
    }
