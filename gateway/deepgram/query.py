"""Deepgram's options, which are all in the URL's query, and their translation to a job's fields."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import HTTPConnection

from speechfleet.client.options import AUDIO_PLACEHOLDER
from speechfleet.contract.limits import MAX_CHANNELS
from speechfleet.contract.names import find_unit
from speechfleet.contract.requests import Priority, TranscribeRequest
from speechfleet.gateway.bodies import filled_fields, validate
from speechfleet.gateway.context import fleet_config_of
from speechfleet.gateway.deepgram.redaction import redaction_for
from speechfleet.gateway.job_fields import IgnoredFields, JobDraft, draft_job
from speechfleet.gateway.raw_audio import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE, WAV_FORMATS, RawFormat

_DEEPGRAM_MODELS = re.compile(
    r"(nova|enhanced|base|whisper)(-[\w.-]+)?"
    r"|general|meeting|phonecall|finance|conversationalai|voicemail|video|custom"
)
_LISTS = ("keyterm", "keywords", "redact", "tag", "extra", "detect_language")
#: The weight after a keyword, as in `snuffleupagus:2.5`.
_INTENSIFIER = re.compile(r":(-?\d*\.?\d+)$")


class ListenQuery(BaseModel):
    """The options that recordings and live streams share."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    language: str | None = None
    keyterm: list[str] = []
    keywords: list[str] = []
    redact: list[str] = []
    punctuate: bool = False
    smart_format: bool = False
    multichannel: bool = False
    encoding: str | None = None
    sample_rate: int | None = Field(default=None, ge=MIN_SAMPLE_RATE, le=MAX_SAMPLE_RATE)
    channels: int = Field(default=1, ge=1, le=MAX_CHANNELS)
    tag: list[str] = []
    extra: list[str] = []
    #: This always holds, since the fleet trains on nothing.
    mip_opt_out: bool = False
    #: This one has `redact` in its name, but is about Deepgram's usage records. The fleet's hold no text.
    redact_usage: bool = False

    @classmethod
    def of(cls, connection: HTTPConnection) -> Self:
        # Clients send many features only to turn them off, and one that the fleet lacks is off already.
        pairs = [
            (name.removesuffix("[]"), value)
            for name, value in connection.query_params.multi_items()
            if name in cls.model_fields or value.lower() != "false"
        ]
        return validate(cls, filled_fields(pairs, _LISTS))

    @property
    def is_punctuated(self) -> bool:
        return self.punctuate or self.smart_format

    @property
    def is_multilingual(self) -> bool:
        return self.language == "multi"

    @property
    def raw_format(self) -> RawFormat | None:
        """The format of the samples, or None for audio that is to have a container."""
        for encoding in WAV_FORMATS:
            if encoding == self.encoding and self.sample_rate:
                return RawFormat(encoding, self.sample_rate, self.channels)
        return None

    @property
    def echoed_metadata(self) -> dict[str, Any]:
        """What the caller wants back in the response's `metadata`."""
        extra = dict(pair.partition(":")[::2] for pair in self.extra)
        return {name: value for name, value in {"tags": self.tag, "extra": extra}.items() if value}

    async def draft(
        self,
        connection: HTTPConnection,
        route_fields: Mapping[str, Any],
        allowed_extras: Collection[str],
        ignored: IgnoredFields,
        default_priority: Priority,
    ) -> JobDraft:
        fields = {
            "audio": AUDIO_PLACEHOLDER,
            "unit": await self._unit(connection),
            "language": None if self.is_multilingual else self.language,
            "keywords": [*self.keyterm, *self._boosted_keywords(ignored)],
            "redact": redaction_for(self.redact),
            "words": True,
            **route_fields,
        }
        return draft_job(
            connection,
            TranscribeRequest,
            fields,
            self,
            allowed_extras=allowed_extras,
            default_priority=default_priority,
            ignored=ignored,
        )

    async def _unit(self, connection: HTTPConnection) -> str | None:
        """Deepgram's names give None, which is the default unit, unless a unit really has such a name."""
        if self.model and _DEEPGRAM_MODELS.fullmatch(self.model):
            return find_unit(self.model, (await fleet_config_of(connection)).units)
        return self.model

    def _boosted_keywords(self, ignored: IgnoredFields) -> list[str]:
        """The `keywords` without their weights. One with a negative weight is to be avoided, so it is left out."""
        boosted = []
        for keyword in self.keywords:
            intensifier = _INTENSIFIER.search(keyword)
            if intensifier is None:
                boosted.append(keyword)
            elif float(intensifier[1]) > 0:
                boosted.append(keyword[: intensifier.start()])
            else:
                ignored.add("keywords", "a keyword can be boosted, but not suppressed.")
        return boosted
