"""A worker's answer to whoever sent it a command or a question, under the sender's token."""

from typing import TypeVar

from pydantic import BaseModel

from speechfleet.store import keys
from speechfleet.store.redis.client import Redis

Reply = TypeVar("Reply", bound=BaseModel)

_KEEP_SECONDS = 60


def send_reply(redis: Redis, token: str, reply: BaseModel) -> None:
    key = keys.replies(token)
    redis.pipeline().rpush(key, reply.model_dump_json()).expire(key, _KEEP_SECONDS).execute()


def wait_for_reply(redis: Redis, token: str, kind: type[Reply], seconds: float) -> Reply | None:
    found = redis.blpop([keys.replies(token)], seconds)
    return kind.model_validate_json(found[1]) if found else None
