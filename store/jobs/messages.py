"""Parsing whatever lies in a unit's queue, and keeping the entries that name no job as dead letters.

Many kinds of malformed message crash a Celery worker, so Celery only gets messages that were rewritten here.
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

#: The rewritten form of a malformed message has only this keyword argument, which says what was wrong.
FAULT_FIELD = "speechfleet_fault"
_JSON = "application/json"
_CALLBACKS = ("callbacks", "errbacks", "chain", "chord")
#: The deepest JSON nesting allowed in a message: a payload's limit, plus room for the body or the chain around it.
_MAX_DEPTH = MAX_JSON_DEPTH + 50
_MAX_DEAD_LETTERS = 100
_MAX_DEAD_LETTER_BYTES = 64 * 2**10
_DEAD_LETTER_SECONDS = 7 * 86_400


def _in_utc(text: object) -> str:
    """Convert an ISO 8601 time to UTC. As in Celery, a time with no zone is taken to be in UTC."""
    with suppress(TypeError, ValueError, OverflowError):
        time = datetime.fromisoformat(text)  # type: ignore[arg-type]
        time = time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)
        # Years 1 and 9999 are refused, because converting them to the worker's own time zone could overflow.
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
class QueueMessage:
    """An entry of a unit's queue, as far as it could be parsed."""

    #: None if the message has no usable id.
    job_id: str | None = None
    task: str = CallRequest.task
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    headers: dict[str, Any] = field(default_factory=dict)
    #: The message's callbacks, chain and chord.
    embedded: dict[str, Any] = field(default_factory=dict)
    #: Why the message can't be run. This text never quotes the job's input.
    fault: str | None = None

    @property
    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        return ([], {FAULT_FIELD: self.fault}) if self.fault else (self.args, self.kwargs)

    def rewritten(self, queue: str) -> bytes:
        """The message in Celery's protocol 2 and kombu's envelope, with a new tag, since a producer may repeat tags."""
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
    """A fault in a message. The error's text continues the sentence "The message ..."."""


def read_message(entry: str | bytes) -> QueueMessage:
    """Parse a queue's entry without ever raising. A malformed one gives a `fault`, and whatever could be read."""
    message = QueueMessage()
    try:
        _read_into(message, entry)
    except _Malformed as error:
        message.fault = f"The message {error}."
    except RecursionError:
        message.fault = f"The message is nested more than {MAX_JSON_DEPTH} deep."
    if message.fault and message.task not in REQUESTS:
        message.task = CallRequest.task
    return message


def _read_into(message: QueueMessage, entry: str | bytes) -> None:
    try:
        envelope = json.loads(entry)
        headers = dict(envelope.get("headers") or {})
    except (ValueError, TypeError, AttributeError):
        raise _Malformed("is not a JSON object in kombu's format") from None
    message.job_id = _job_id(headers.get("id"))
    task = headers.get("task")
    message.task = task if isinstance(task, str) else ""
    body = _body(envelope, headers)
    if isinstance(body, dict) and body.keys() & {"task", "args"}:  # Protocol 1 has everything in the body.
        headers = {"group": body.get("taskset")} | body | headers
        message.job_id = _job_id(headers.get("id"))
        message.task = str(headers.get("task"))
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
    except Exception as error:  # Celery's JSON types each raise errors of their own.
        reason = explain(error) if isinstance(error, ValidationError) else "it is not plain JSON"
        raise _Malformed(f"has a wrong header: {reason}") from None
    if is_deeper_than(body, _MAX_DEPTH):
        raise RecursionError
    message.args, message.kwargs = args, kwargs
    if FAULT_FIELD in kwargs:
        message.fault = str(kwargs[FAULT_FIELD]).encode(errors="replace").decode()
    # An unknown task is a fault only from a bare producer. With a part header, it is left to a newer worker.
    elif message.task not in REQUESTS and read.part is None:
        name = message.task[:100]
        raise _Malformed(f"names no task of the fleet: {name!r}{suggest(name, REQUESTS).rstrip('.')}")


def _job_id(given: object) -> str | None:
    """A header's value as a job id, or None if it can't be one. A number counts as its text."""
    text = str(given) if type(given) in (str, int, float) else ""
    if 0 < len(text) <= MAX_JOB_ID_CHARACTERS:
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
    except Exception as error:  # Each decompressor and JSON type raises errors of its own.
        if isinstance(error.__context__, RecursionError):
            raise error.__context__ from None
        raise _Malformed("has a body that can't be read as JSON") from None


class DeadLetter(BaseModel):
    """An entry of a unit's queue that names no job."""

    time: float
    queue: str
    reason: str
    #: The start of the entry, with any bytes that aren't UTF-8 escaped.
    entry: str


def set_aside(redis: Redis, queue: str, entry: bytes, message: QueueMessage) -> str:
    """Keep an entry that names no job as a dead letter. Returns the reason, for the log."""
    letter = DeadLetter(
        time=datetime.now(UTC).timestamp(),
        queue=queue,
        reason=f"{message.fault or ''} It has no usable task id.".strip(),
        entry=entry[:_MAX_DEAD_LETTER_BYTES].decode(errors="backslashreplace"),
    )
    batch = redis.pipeline().lpush(keys.DEAD_LETTERS, letter.model_dump_json())
    batch.ltrim(keys.DEAD_LETTERS, 0, _MAX_DEAD_LETTERS - 1)
    batch.expire(keys.DEAD_LETTERS, _DEAD_LETTER_SECONDS).execute()
    return letter.reason


def read_dead_letters(redis: Redis) -> Sequence[DeadLetter]:
    """The queue entries that were set aside for naming no job, the newest first."""
    return [DeadLetter.model_validate_json(each) for each in redis.lrange(keys.DEAD_LETTERS, 0, -1)]
