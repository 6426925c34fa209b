"""Reading a body within its size limits: JSON, a form, or a file. A large upload goes to storage as it arrives."""

import io
import json
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from contextlib import aclosing, asynccontextmanager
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
from speechfleet.gateway.raw_audio import RawFormat, has_container
from speechfleet.gateway.redaction_guard import refuse_stray_redaction
from speechfleet.gateway.retries import RetryTracker

Schema = TypeVar("Schema", bound=BaseModel)

#: The limit on a JSON body, and on everything in a form except its file.
_MAX_TEXT_BYTES = MAX_PAYLOAD_BYTES + 2**20
_MAX_FORM_FIELDS = 3_000
_MAX_FILENAME_CHARACTERS = 200
_DEFAULT_FILENAME = "audio"
#: An upload goes to storage in chunks of this size. A smaller file stays in memory until its job is sent.
_UPLOAD_CHUNK_BYTES = 2**20
_FILE_FIELDS = ("file", "audio", "audio_file", "audio_sample")


def openapi_body(
    *, json: type[BaseModel] | None = None, form: type[BaseModel] | None = None, file_field: str = "file"
) -> dict[str, Any]:
    """A route's `openapi_extra`. FastAPI can't document a body that the route reads for itself."""
    content = {}
    if json:
        content["application/json"] = {"schema": json.model_json_schema()}
    if form:
        schema = form.model_json_schema()
        schema["properties"][file_field] = {"type": "string", "format": "binary"}
        schema.setdefault("required", []).append(file_field)
        content["multipart/form-data"] = {"schema": schema}
    return {"requestBody": {"required": True, "content": content}}


def openapi_query(schema: type[BaseModel]) -> dict[str, Any]:
    """As `openapi_body`, for a query that the route reads for itself."""
    fields = schema.model_json_schema()["properties"]
    return {"parameters": [{"name": name, "in": "query", "schema": fields[name]} for name in fields]}


def validate(schema: type[Schema], fields: Any) -> Schema:
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise invalid_request(explain(error)) from None


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


def filled_fields(pairs: Iterable[tuple[str, str]], lists: Collection[str] = ()) -> dict[str, Any]:
    """The fields that aren't blank. A repeated field gives its last value, unless `lists` names it."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if value and name in lists:
            fields.setdefault(name, []).append(value)
        elif value:
            fields[name] = value
    return fields


async def read_json(request: Request, schema: type[Schema], *, is_query_read: bool = False) -> Schema:
    """`is_query_read` says that the route takes its options from the query, so that `redact` there has an effect."""
    if not is_query_read:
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
    #: The name and value of each text field, in order. A field called `name[]` is kept as `name`.
    pairs: list[tuple[str, str]] = field(default_factory=list)
    #: The upload, as the client takes a job's audio: a `StreamedUpload`, or a `BytesIO` for a file kept in memory.
    file: Any = None
    filename: str = ""

    def fields(self, lists: Collection[str] = ()) -> dict[str, Any]:
        return filled_fields(self.pairs, lists)

    def require_file(self) -> Any:
        if self.file is None:
            raise invalid_request("file: the form has none. Upload the audio itself, and not its name.")
        return self.file


@asynccontextmanager
async def read_form(
    request: Request, max_file_bytes: int, *, in_memory: bool = False, raw_format: RawFormat | None = None
) -> AsyncIterator[Form]:
    """Read a multipart form. Its file is deleted from storage when the block ends, unless a job has taken it."""
    _, options = parse_options_header(request.headers.get("content-type", ""))
    if not (is_form(request) and options.get(b"boundary")):
        raise invalid_request("The request must be multipart/form-data, with the audio as `file`.")
    refuse_stray_redaction(request.query_params)
    _check_content_length(request, max_file_bytes, allowance=_MAX_TEXT_BYTES)
    async with aclosing(_Upload(request, max_file_bytes, raw_format)) as upload:
        builder = _FormBuilder(upload)
        body_bytes = 0
        try:
            parser = MultipartParser(options[b"boundary"], builder.callbacks())
            async for chunk in request.stream():
                parser.write(chunk)
                body_bytes += len(chunk)
                _check_size(body_bytes - upload.size, _MAX_TEXT_BYTES, "The form beside its file")
                if not in_memory:
                    await upload.store_full_chunk()
        except FormParserError:
            raise invalid_request("The form can't be read as multipart/form-data.") from None
        except UnicodeDecodeError:
            raise invalid_request("A field of the form is not valid UTF-8.") from None
        if not builder.is_complete:
            raise invalid_request("The form was cut short.")
        form = builder.form
        RetryTracker.of(request).add_content(repr(form.pairs).encode())
        if upload.name:
            form.file = await upload.finish()
            form.filename = upload.name
        yield form


@asynccontextmanager
async def read_file(
    request: Request, max_bytes: int, raw_format: RawFormat | None, on_chunk: Callable[[bytes], None]
) -> AsyncIterator[Any]:
    """Read a body that is the audio itself. The block gets it as it would a form's file."""
    _check_content_length(request, max_bytes)
    async with aclosing(_Upload(request, max_bytes, raw_format)) as upload:
        upload.name = _DEFAULT_FILENAME
        async for chunk in request.stream():
            upload.add(chunk)
            on_chunk(chunk)
            await upload.store_full_chunk()
        if not upload.size:
            raise invalid_request("The request's body is empty. Send the audio as the body.")
        yield await upload.finish()


class _Upload:
    """A file on its way in. With a `raw_format`, it gets a WAV header, so that workers read it like any other."""

    def __init__(self, request: Request, max_bytes: int, raw_format: RawFormat | None) -> None:
        #: The file's name, which is empty until the file has begun.
        self.name = ""
        self.size = 0
        self._request = request
        self._max_bytes = max_bytes
        self._raw_format = raw_format
        self._buffer = bytearray()
        self._stored: StreamedUpload | None = None

    def add(self, data: bytes) -> None:
        self._buffer += data
        self.size += len(data)
        RetryTracker.of(self._request).add_content(data)
        _check_size(self.size, self._max_bytes, "The file")

    async def store_full_chunk(self) -> None:
        if len(self._buffer) < _UPLOAD_CHUNK_BYTES:
            return
        if self._stored is None:
            self._add_header()
            begin = partial(blocking_client_of(self._request).begin_upload, self.name)
            self._stored = await off_loop(begin, StreamedUpload.close)
        await off_loop(partial(self._stored.write, self._take_buffer()), threads=FILE_THREADS)

    async def finish(self) -> StreamedUpload | io.BytesIO:
        if self._stored:
            await off_loop(partial(self._stored.write, self._take_buffer(), last=True), threads=FILE_THREADS)
            return self._stored
        self._add_header()
        file = io.BytesIO(self._take_buffer())
        file.name = self.name
        return file

    async def aclose(self) -> None:
        if self._stored:
            await off_loop(self._stored.close, threads=FILE_THREADS)

    def _add_header(self) -> None:
        if self._raw_format and self._buffer and not has_container(self._buffer):
            self._buffer[:0] = self._raw_format.wav_header()

    def _take_buffer(self) -> bytes:
        chunk = bytes(self._buffer)
        self._buffer = bytearray()
        return chunk


class _FormBuilder:
    """Builds a `Form` from python-multipart's callbacks, and passes its file's bytes to an `_Upload`."""

    def __init__(self, upload: _Upload) -> None:
        self.form = Form()
        self.is_complete = False
        self._upload = upload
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
            if self._upload.name:
                raise invalid_request("file: the form has several. Send one at a time.")
            self._field_name = None
            self._upload.name = _safe_filename(disposition[b"filename"])

    def _add_data(self, data: bytes, start: int, end: int) -> None:
        if self._field_name is None:
            self._upload.add(data[start:end])
        else:
            self._field_value += data[start:end]

    def _end_field(self) -> None:
        if self._field_name is not None:
            self.form.pairs.append((self._field_name, self._field_value.decode()))
        self._field_value.clear()

    def _end_form(self) -> None:
        self.is_complete = True


def _safe_filename(raw: bytes) -> str:
    """An upload's name without its folders, so that a caller can't choose where the file is stored."""
    basename = raw.decode(errors="replace").replace("\\", "/").rpartition("/")[2]
    return basename[-_MAX_FILENAME_CHARACTERS:].replace("\0", "") or _DEFAULT_FILENAME


def _check_content_length(request: Request, max_bytes: int, allowance: int = 0) -> None:
    """Refuse an oversized body before reading it. `allowance` is what a form may hold beside its file."""
    length = request.headers.get("content-length", "")
    if length.isdecimal():
        _check_size(int(length) - allowance, max_bytes, "The upload")


def _check_size(size: int, max_bytes: int, subject: str) -> None:
    if size > max_bytes:
        raise FleetError("too_large", f"{subject} is over the limit of {max_bytes:,} bytes.")
