"""Reading whatever lies in a unit's queue, and setting aside what names no job.

Celery ends a worker on many kinds of malformed message. So it only gets messages that are written anew here.
"""

import base64
import json
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any

from kombu import compression, serialization
from kombu.utils import json as celery_json
from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from speechfleet.contract.errors import explain
from speechfleet.contract.json_values import is_deeper_than
from speechfleet.contract.limits import MAX_JOB_ID_CHARACTERS, MAX_JSON_DEPTH
from speechfleet.contract.names import suggest
from speechfleet.contract.requests import REQUESTS, CallRequest
from speechfleet.store import keys
from speechfleet.store.redis.client import Redis

#: The only keyword argument of a message that is written anew for a malformed one. It holds the reason.
FAULT_FIELD = "speechfleet_fault"
_JSON = "application/json"
_CALLBACKS = ("callbacks", "errbacks", "chain", "chord")
#: A payload of the greatest depth, with room for the body or the chain around it.
_MAX_DEPTH = MAX_JSON_DEPTH + 50
_MAX_DEAD_LETTERS, _DEAD_LETTER_BYTES, _DEAD_LETTER_SECONDS = 100, 64 * 2**10, 7 * 86_400


def _in_utc(text: object) -> str:
    """A time with no zone is in UTC, as Celery has it."""
    with suppress(TypeError, ValueError, OverflowError):
        time = datetime.fromisoformat(text)  # type: ignore[arg-type]
        time = time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)
        # The calendar's first and last years may not exist in the worker's own zone.
        if datetime.min.year < time.year < datetime.max.year:
            return time.isoformat()
    raise ValueError("is no time in ISO 8601")


_Time = Annotated[str, BeforeValidator(_in_utc)]


class _Headers(BaseModel, coerce_numbers_to_str=True):
    """The headers that the fleet acts on, beside `task` and `id`."""

    root_id: str | None = None
    parent_id: str | None = None
    group: str | None = None
    group_index: int | None = None
    ignore_result: bool | None = None
    eta: _Time | None = None
    expires: _Time | None = None
    stamped_headers: list[str] | None = None
    stamps: dict[str, Any] = {}
    part: int | None = Field(default=None, alias=keys.PART_HEADER, ge=-1, le=10**6, strict=True)


@dataclass
class Message:
    #: None if it has no id that a job could go by.
    job_id: str | None = None
    task: str = CallRequest.task
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    headers: dict[str, Any] = field(default_factory=dict)
    #: Its callbacks, chain and chord.
    embedded: dict[str, Any] = field(default_factory=dict)
    #: Why it can't be run. It never quotes the job's input.
    fault: str | None = None

    @property
    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        return ([], {FAULT_FIELD: self.fault}) if self.fault else (self.args, self.kwargs)

    def rewritten(self, queue: str) -> bytes:
        """In Celery's protocol 2 and kombu's envelope. Its tag is new, since a producer may repeat its own."""
        envelope = {
            "body": celery_json.dumps([*self.arguments, self.embedded]),
            "content-type": _JSON,
            "content-encoding": "utf-8",
            "headers": self.headers | {"task": self.task, "id": self.job_id},
            "properties": {
                "delivery_info": {"exchange": "", "routing_key": queue},
                "delivery_tag": str(uuid.uuid4()),
            },
        }
        return str(celery_json.dumps(envelope)).encode()


class _Malformed(Exception):
    """Its text continues the sentence "The message ..."."""


def read_message(entry: str | bytes) -> Message:
    """Never raises. A malformed message has a `fault`, and whatever else could be read of it."""
    message = Message()
    try:
        _read_into(message, entry)
    except _Malformed as error:
        message.fault = f"The message {error}."
    except RecursionError:
        message.fault = f"The message is nested more than {MAX_JSON_DEPTH} deep."
    if message.fault and message.task not in REQUESTS:
        message.task = CallRequest.task
    return message


def _read_into(message: Message, entry: str | bytes) -> None:
    try:
        envelope = json.loads(entry)
        headers = dict(envelope.get("headers") or {})
    except (ValueError, TypeError, AttributeError):
        raise _Malformed("is not a JSON object in kombu's format") from None
    message.job_id = _job_id(headers.get("id"))
    message.task = task if isinstance(task := headers.get("task"), str) else ""
    body = _body(envelope, headers)
    if isinstance(body, dict) and body.keys() & {"task", "args"}:  # Protocol 1 has everything in the body.
        headers = {"group": body.get("taskset")} | body | headers
        message.job_id, message.task = _job_id(headers.get("id")), str(headers.get("task"))
        body = [body.get("args") or [], body.get("kwargs") or {}, body]
    match body:
        case [list(args), dict(kwargs), dict() | None as embedded]:
            embedded = {name: (embedded or {}).get(name) for name in _CALLBACKS}
        case _:
            raise _Malformed("has a body that is not [args, kwargs, embed], as Celery's protocol has it")
    given = {name: value for name, value in headers.items() if value is not None}
    if is_deeper_than([embedded, given.get("stamps")], _MAX_DEPTH):
        raise RecursionError
    message.embedded = embedded
    try:
        read = _Headers.model_validate(given)
        message.headers = celery_json.loads(read.model_dump_json(by_alias=True, exclude_defaults=True))
    except Exception as error:  # As in `_body`.
        reason = explain(error) if isinstance(error, ValidationError) else "it is not plain JSON"
        raise _Malformed(f"has a wrong header: {reason}") from None
    if is_deeper_than(body, _MAX_DEPTH):
        raise RecursionError
    message.args, message.kwargs = args, kwargs
    if FAULT_FIELD in kwargs:
        message.fault = str(kwargs[FAULT_FIELD]).encode(errors="replace").decode()
    # A newer client's task is left to a newer worker.
    elif message.task not in REQUESTS and read.part is None:
        name = message.task[:100]
        raise _Malformed(f"names no task of the fleet: {name!r}{suggest(name, REQUESTS).rstrip('.')}")


def _job_id(given: object) -> str | None:
    """A number counts as its text."""
    if type(given) in (str, int, float) and 0 < len(text := str(given)) <= MAX_JOB_ID_CHARACTERS:
        with suppress(UnicodeEncodeError):
            return text.encode().decode()
    return None


def _body(envelope: dict[str, Any], headers: dict[str, Any]) -> Any:
    if envelope.get("content-type") != _JSON:
        raise _Malformed(f"has a content-type other than {_JSON}")
    try:
        body = envelope["body"]
        if envelope["properties"].get("body_encoding") == "base64":
            body = base64.b64decode(body)
        if method := headers.get("compression"):
            body = compression.decompress(body, method)
        return serialization.loads(body, _JSON, envelope.get("content-encoding"), accept=[_JSON])
    except (
        Exception
    ) as error:  # Each decompressor, and each of Celery's types in JSON, has errors of its own.
        if isinstance(cause := error.__context__, RecursionError):
            raise cause from None
        raise _Malformed("has a body that can't be read as JSON") from None


class DeadLetter(BaseModel):
    """An entry of a unit's queue that names no job."""

    time: float
    queue: str
    reason: str
    #: Its beginning, with any bytes that aren't UTF-8 escaped.
    entry: str


def set_aside(redis: Redis, queue: str, entry: bytes, message: Message) -> str:
    """Returns the reason."""
    letter = DeadLetter(
        time=datetime.now(UTC).timestamp(),
        queue=queue,
        reason=f"{message.fault or ''} It has no id that a job could go by.".strip(),
        entry=entry[:_DEAD_LETTER_BYTES].decode(errors="backslashreplace"),
    )
    batch = redis.pipeline().lpush(keys.DEAD_LETTERS, letter.model_dump_json())
    batch.ltrim(keys.DEAD_LETTERS, 0, _MAX_DEAD_LETTERS - 1)
    batch.expire(keys.DEAD_LETTERS, _DEAD_LETTER_SECONDS).execute()
    return letter.reason


def read_dead_letters(redis: Redis) -> Sequence[DeadLetter]:
    """The newest first."""
    return [DeadLetter.model_validate_json(each) for each in redis.lrange(keys.DEAD_LETTERS, 0, -1)]
