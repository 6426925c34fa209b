"""Reading a JSON or multipart body within its size limits. A large upload is streamed to storage as it arrives."""

import io
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from speechfleet.client.event_loop import FILE_THREADS, off_loop
from speechfleet.client.transports.uploads import StreamedUpload
from speechfleet.contract.errors import FleetError, explain
from speechfleet.contract.limits import MAX_PAYLOAD_BYTES
from speechfleet.gateway.context import blocking_client_of
from speechfleet.gateway.errors import invalid_request
from speechfleet.gateway.redaction_guard import refuse_stray_redaction
from speechfleet.gateway.retries import RetryTracker

Schema = TypeVar("Schema", bound=BaseModel)

#: The limit on a JSON body, and on everything in a form except its file.
_MAX_TEXT_BYTES = MAX_PAYLOAD_BYTES + 2**20
_MAX_FORM_FIELDS = 3_000
_MAX_FILENAME_CHARACTERS = 200
#: An upload goes to storage in chunks of this size. A smaller file stays in memory until its job is sent.
_UPLOAD_CHUNK_BYTES = 2**20
_FILE_FIELDS = ("file", "audio", "audio_sample")


def openapi_body(
    *, json: type[BaseModel] | None = None, form: type[BaseModel] | None = None
) -> dict[str, Any]:
    """A route's `openapi_extra`. FastAPI can't document a body that the route reads for itself."""
    content = {}
    if json:
        content["application/json"] = {"schema": json.model_json_schema()}
    if form:
        schema = form.model_json_schema()
        schema["properties"]["file"] = {"type": "string", "format": "binary"}
        schema.setdefault("required", []).append("file")
        content["multipart/form-data"] = {"schema": schema}
    return {"requestBody": {"required": True, "content": content}}


def validate(schema: type[Schema], fields: Any) -> Schema:
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise invalid_request(explain(error)) from None


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


async def read_json(request: Request, schema: type[Schema]) -> Schema:
    refuse_stray_redaction(request.query_params)
    _check_content_length(request, _MAX_TEXT_BYTES)
    retries = RetryTracker.of(request)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        retries.add_content(chunk)
        _check_size(len(body), _MAX_TEXT_BYTES, "The request")
    return validate(schema, parse_json_object(body))


def parse_json_object(text: str | bytearray) -> dict[str, Any]:
    """The fields of a JSON object. A field that is null counts as unset, and is left out."""
    try:
        fields = json.loads(text or "{}")
    except (ValueError, RecursionError):
        raise invalid_request("The request's body is not valid JSON.") from None
    if not isinstance(fields, dict):
        raise invalid_request("The request's body must be a JSON object.")
    return {name: value for name, value in fields.items() if value is not None}


@dataclass
class Form:
    #: Every value of each text field, in order. A field called `name[]` is kept under `name`.
    values: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    #: The upload, as the client takes a job's audio: a `StreamedUpload`, or a `BytesIO` for a file kept in memory.
    file: Any = None

    def fields(self, lists: Collection[str] = ()) -> dict[str, Any]:
        """The text fields that aren't blank. A repeated field gives its last value, unless `lists` names it."""
        fields: dict[str, Any] = {}
        for name, values in self.values.items():
            if filled := [value for value in values if value]:
                fields[name] = filled if name in lists else filled[-1]
        return fields

    def require_file(self) -> Any:
        if self.file is None:
            raise invalid_request("file: the form has none. Upload the audio itself, and not its name.")
        return self.file


@asynccontextmanager
async def read_form(request: Request, max_file_bytes: int, *, in_memory: bool = False) -> AsyncIterator[Form]:
    """Read a multipart form. Its file is deleted from storage when the block ends, unless a job has taken it."""
    _, options = parse_options_header(request.headers.get("content-type", ""))
    if not (is_form(request) and options.get(b"boundary")):
        raise invalid_request("The request must be multipart/form-data, with the audio as `file`.")
    refuse_stray_redaction(request.query_params)
    _check_content_length(request, max_file_bytes, allowance=_MAX_TEXT_BYTES)
    retries = RetryTracker.of(request)
    builder = _FormBuilder(max_file_bytes, on_file_data=retries.add_content)
    body_bytes = 0
    staging: StreamedUpload | None = None
    try:
        try:
            parser = MultipartParser(options[b"boundary"], builder.callbacks())
            async for chunk in request.stream():
                parser.write(chunk)
                body_bytes += len(chunk)
                _check_size(body_bytes - builder.file_bytes, _MAX_TEXT_BYTES, "The form beside its file")
                if not in_memory and len(builder.file_buffer) >= _UPLOAD_CHUNK_BYTES:
                    if staging is None:
                        staging = await _start_staging(request, builder.filename)
                    await off_loop(partial(staging.write, builder.take_file_buffer()), threads=FILE_THREADS)
        except FormParserError:
            raise invalid_request("The form can't be read as multipart/form-data.") from None
        except UnicodeDecodeError:
            raise invalid_request("A field of the form is not valid UTF-8.") from None
        if not builder.is_complete:
            raise invalid_request("The form was cut short.")
        form = builder.form
        retries.add_content(repr(dict(form.values)).encode())
        if staging:
            await off_loop(
                partial(staging.write, builder.take_file_buffer(), last=True), threads=FILE_THREADS
            )
            form.file = staging
        elif builder.filename:
            form.file = io.BytesIO(builder.take_file_buffer())
            form.file.name = builder.filename
        yield form
    finally:
        if staging:
            await off_loop(staging.close, threads=FILE_THREADS)


async def _start_staging(request: Request, filename: str) -> StreamedUpload:
    return await off_loop(partial(blocking_client_of(request).begin_upload, filename), StreamedUpload.close)


class _FormBuilder:
    """Builds a `Form` from python-multipart's callbacks, and buffers the file's bytes for `read_form` to take."""

    def __init__(self, max_file_bytes: int, on_file_data: Callable[[bytes], None]) -> None:
        self.form = Form()
        self.filename = ""
        self.file_buffer = bytearray()
        self.file_bytes = 0
        self.is_complete = False
        self._max_file_bytes = max_file_bytes
        self._on_file_data = on_file_data
        self._field_count = 0
        self._header_name = bytearray()
        self._header_value = bytearray()
        self._disposition: dict[bytes, bytes] = {}
        #: The name of the text field that is being read, or None while the file is being read.
        self._field_name: str | None = None
        self._field_value = bytearray()

    def callbacks(self) -> Any:
        return {
            "on_header_field": lambda data, start, end: self._header_name.extend(data[start:end].lower()),
            "on_header_value": lambda data, start, end: self._header_value.extend(data[start:end]),
            "on_header_end": self._end_header,
            "on_headers_finished": self._begin_field,
            "on_part_data": self._add_data,
            "on_part_end": self._end_field,
            "on_end": self._end_form,
        }

    def take_file_buffer(self) -> bytes:
        chunk = bytes(self.file_buffer)
        self.file_buffer = bytearray()
        return chunk

    def _end_header(self) -> None:
        if self._header_name == b"content-disposition":
            _, self._disposition = parse_options_header(bytes(self._header_value))
        self._header_name.clear()
        self._header_value.clear()

    def _begin_field(self) -> None:
        self._field_count += 1
        if self._field_count > _MAX_FORM_FIELDS:
            raise FleetError("too_large", f"The form has over {_MAX_FORM_FIELDS:,} fields.")
        disposition = self._disposition
        self._disposition = {}
        self._field_name = disposition.get(b"name", b"").decode().removesuffix("[]")
        if self._field_name in _FILE_FIELDS and b"filename" in disposition:
            if self.filename:
                raise invalid_request("file: the form has several. Send one at a time.")
            self._field_name = None
            self.filename = _safe_filename(disposition[b"filename"])

    def _add_data(self, data: bytes, start: int, end: int) -> None:
        chunk = data[start:end]
        if self._field_name is not None:
            self._field_value += chunk
            return
        self.file_buffer += chunk
        self.file_bytes += len(chunk)
        self._on_file_data(chunk)
        _check_size(self.file_bytes, self._max_file_bytes, "The file")

    def _end_field(self) -> None:
        if self._field_name is not None:
            self.form.values[self._field_name].append(self._field_value.decode())
        self._field_value.clear()

    def _end_form(self) -> None:
        self.is_complete = True


def _safe_filename(raw: bytes) -> str:
    """An upload's name without its folders, so that a caller can't choose where the file is stored."""
    basename = raw.decode(errors="replace").replace("\\", "/").rpartition("/")[2]
    return basename[-_MAX_FILENAME_CHARACTERS:].replace("\0", "") or "audio"


def _check_content_length(request: Request, max_bytes: int, allowance: int = 0) -> None:
    """Refuse an oversized body before reading it. `allowance` is what a form may hold beside its file."""
    length = request.headers.get("content-length", "")
    if length.isdecimal():
        _check_size(int(length) - allowance, max_bytes, "The upload")


def _check_size(size: int, max_bytes: int, subject: str) -> None:
    if size > max_bytes:
        raise FleetError("too_large", f"{subject} is over the limit of {max_bytes:,} bytes.")
