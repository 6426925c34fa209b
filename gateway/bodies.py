"""Reading a request's body within limits. A form's file goes to storage as it comes."""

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

from speechfleet.client.event_loop import FILES, off_loop
from speechfleet.client.transports.uploads import Staging
from speechfleet.contract.errors import FleetError, explain
from speechfleet.contract.limits import MAX_PAYLOAD_BYTES
from speechfleet.gateway.calls import fleet_of
from speechfleet.gateway.errors import refusal
from speechfleet.gateway.retries import Retries

Shape = TypeVar("Shape", bound=BaseModel)

#: For JSON, and for a form beside its file.
_MAX_TEXT_BYTES = MAX_PAYLOAD_BYTES + 2**20
_MAX_FIELDS = 3_000
#: An upload goes to storage in chunks of this size. A smaller file is sent from memory.
_CHUNK_BYTES = 2**20
_FILE_FIELDS = ("file", "audio", "audio_sample")


def described(**shapes: type[BaseModel]) -> dict[str, Any]:
    """For the OpenAPI document, since FastAPI doesn't read these bodies itself."""
    content = {}
    for kind, shape in shapes.items():
        schema = shape.model_json_schema()
        if kind == "form":
            schema["properties"]["file"] = {"type": "string", "format": "binary"}
            schema.setdefault("required", []).append("file")
        content["multipart/form-data" if kind == "form" else "application/json"] = {"schema": schema}
    return {"requestBody": {"required": True, "content": content}}


def parse(shape: type[Shape], fields: Any) -> Shape:
    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        raise refusal(explain(error)) from None


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


async def read_json(request: Request, shape: type[Shape]) -> Shape:
    _check_length(request, _MAX_TEXT_BYTES, 0)
    body, retries = bytearray(), Retries.of(request)
    async for chunk in request.stream():
        body += chunk
        retries.note(chunk)
        _check_size(len(body), _MAX_TEXT_BYTES, "The request")
    return parse(shape, parse_json(body))


def parse_json(text: str | bytearray) -> dict[str, Any]:
    """An object's fields. A null is unset."""
    try:
        fields = json.loads(text or "{}")
    except (ValueError, RecursionError):
        raise refusal("The request's body is not valid JSON.") from None
    if not isinstance(fields, dict):
        raise refusal("The request's body must be a JSON object.")
    return {name: value for name, value in fields.items() if value is not None}


@dataclass
class Form:
    texts: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    #: What a job method takes as its audio.
    file: Any = None

    def fields(self, lists: Collection[str] = ()) -> dict[str, Any]:
        """A blank is unset. `name[]` is read as `name`."""
        filled = {name: [each for each in values if each] for name, values in self.texts.items()}
        return {name: values if name in lists else values[-1] for name, values in filled.items() if values}

    @property
    def audio(self) -> Any:
        if self.file is None:
            raise refusal("file: the form has none. Upload the audio itself, and not its name.")
        return self.file


@asynccontextmanager
async def read_form(request: Request, max_bytes: int, *, staged: bool = True) -> AsyncIterator[Form]:
    """Unless a job has taken the file by the end of the block, it is deleted. Without `staged` it stays in memory."""
    _, options = parse_options_header(request.headers.get("content-type", ""))
    if not (is_form(request) and options.get(b"boundary")):
        raise refusal("The request must be multipart/form-data, with the audio as `file`.")
    _check_length(request, max_bytes, _MAX_TEXT_BYTES)
    parts, size = _Parts(max_bytes, (retries := Retries.of(request)).note), 0
    staging: Staging | None = None
    try:
        try:
            parser = MultipartParser(options[b"boundary"], parts.callbacks())
            async for chunk in request.stream():
                parser.write(chunk)
                _check_size(
                    (size := size + len(chunk)) - parts.file_bytes,
                    _MAX_TEXT_BYTES,
                    "The form beside its file",
                )
                if staged and len(parts.sound) >= _CHUNK_BYTES:
                    if staging is None:
                        staging = await _stage(request, parts.name)
                    await off_loop(partial(staging.write, parts.take()), threads=FILES)
        except FormParserError:
            raise refusal("The form can't be read as multipart/form-data.") from None
        if not parts.has_ended:
            raise refusal("The form was cut short.")
        retries.note(repr(dict(parts.form.texts)).encode())
        if staging:
            await off_loop(partial(staging.write, parts.take(), last=True), threads=FILES)
            parts.form.file = staging
        elif parts.name:
            parts.form.file = io.BytesIO(parts.take())
            parts.form.file.name = parts.name
        yield parts.form
    finally:
        if staging:
            await off_loop(staging.close, threads=FILES)


async def _stage(request: Request, name: str) -> Staging:
    return await off_loop(partial(fleet_of(request).stage, name), Staging.close)


class _Parts:
    def __init__(self, max_bytes: int, on_sound: Callable[[bytes], None]) -> None:
        self._on_sound = on_sound
        self.form, self.sound, self.name, self.file_bytes, self.has_ended = Form(), bytearray(), "", 0, False
        self._max_bytes, self._count = max_bytes, 0
        self._head, self._text = bytearray(), bytearray()
        self._options: dict[bytes, bytes] = {}
        #: The field that is being read, or None for the file.
        self._field: str | None = None

    def callbacks(self) -> Any:
        return {
            "on_header_field": lambda data, start, end: self._head.extend(data[start:end].lower()),
            "on_header_value": lambda data, start, end: self._text.extend(data[start:end]),
            "on_header_end": self._end_header,
            "on_headers_finished": self._begin,
            "on_part_data": self._add,
            "on_part_end": self._end,
            "on_end": lambda: setattr(self, "has_ended", True),
        }

    def take(self) -> bytes:
        chunk, self.sound = bytes(self.sound), bytearray()
        return chunk

    def _end_header(self) -> None:
        if self._head == b"content-disposition":
            self._options = parse_options_header(bytes(self._text))[1]
        self._head, self._text = bytearray(), bytearray()

    def _begin(self) -> None:
        options, self._options, self._count = self._options, {}, self._count + 1
        self._field = options.get(b"name", b"").decode(errors="replace").removesuffix("[]")
        if self._count > _MAX_FIELDS:
            raise FleetError("too_large", f"The form has over {_MAX_FIELDS:,} fields.")
        if self._field in _FILE_FIELDS and b"filename" in options:
            if self.name:
                raise refusal("file: the form has several. Send one at a time.")
            name = options[b"filename"].decode(errors="replace").replace("\\", "/").rpartition("/")[2]
            self._field, self.name = None, name[-200:].replace("\0", "") or "audio"

    def _add(self, data: bytes, start: int, end: int) -> None:
        (self.sound if self._field is None else self._text).extend(data[start:end])
        if self._field is None:
            self.file_bytes += end - start
            self._on_sound(data[start:end])
        _check_size(self.file_bytes, self._max_bytes, "The file")

    def _end(self) -> None:
        if self._field is not None:
            self.form.texts[self._field].append(self._text.decode(errors="replace"))
        self._text = bytearray()


def _check_length(request: Request, most: int, beside: int) -> None:
    if (length := request.headers.get("content-length", "")).isdecimal():
        _check_size(int(length) - beside, most, "The upload")


def _check_size(size: int, most: int, what: str) -> None:
    if size > most:
        raise FleetError("too_large", f"{what} is over the limit of {most:,} bytes.")
