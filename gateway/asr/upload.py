"""What both routes share: the audio is a form's `audio_file`, and the options are in the query."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict
from starlette.requests import Request

from speechfleet.client.options import AUDIO_PLACEHOLDER
from speechfleet.contract.string_fields import LIST_FIELDS, decode_form_values
from speechfleet.gateway.aliases import unit_for
from speechfleet.gateway.bodies import Form, filled_fields, openapi_body, openapi_query, read_form, validate
from speechfleet.gateway.context import settings_of
from speechfleet.gateway.errors import invalid_request
from speechfleet.gateway.raw_audio import RawFormat

_RAW_FORMAT = RawFormat("linear16", 16_000)


class UploadOptions(BaseModel):
    model_config = ConfigDict(extra="allow")

    #: False says that the file has raw 16-bit mono samples at 16 kHz.
    encode: bool = True
    #: The path of the film that the audio is from, which Bazarr may send for the server's log.
    video_file: str | None = None
    model: str | None = None

    @property
    def job_fields(self) -> dict[str, Any]:
        metadata = {"video_file": self.video_file} if self.video_file else None
        return {"audio": AUDIO_PLACEHOLDER, "unit": unit_for(self.model), "metadata": metadata}


Options = TypeVar("Options", bound=UploadOptions)


def openapi_for(schema: type[UploadOptions]) -> dict[str, Any]:
    return openapi_body(form=_FileOnly, file_field="audio_file") | openapi_query(schema)


class _FileOnly(BaseModel):
    pass


@asynccontextmanager
async def read_upload(request: Request, schema: type[Options]) -> AsyncIterator[tuple[Options, Form]]:
    """The request's options and its form. An option may also be in the form, except `encode`, which is needed first."""
    query = request.query_params.multi_items()
    is_encoded = validate(schema, filled_fields(query)).encode
    max_bytes = settings_of(request).max_upload_bytes
    async with read_form(request, max_bytes, raw_format=None if is_encoded else _RAW_FORMAT) as form:
        options = validate(schema, decode_form_values(filled_fields([*form.pairs, *query], LIST_FIELDS)))
        if options.encode != is_encoded:
            raise invalid_request("encode belongs in the URL's query.")
        if form.file is None:
            raise invalid_request("audio_file: the form has none. Upload the audio itself, and not its name.")
        yield options, form
