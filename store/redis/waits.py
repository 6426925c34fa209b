"""Operations that wait for Redis, written once for both the plain client and the asyncio one.

Such an operation is a generator. Where it would block, it yields a `Wait`, and its caller does the waiting.
"""

import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from redis import RedisError

from speechfleet.store.redis.client import Redis

T = TypeVar("T")

RETRY_SECONDS = 0.2


@dataclass
class Wait:
    """A pause of `seconds`, or a blocking read that takes up to that long.

    A read that fails leaves `reply` unset. The operation's next command then meets the fault, and reports it.
    """

    seconds: float
    #: It makes one call on the client that it is given, which may be a `redis.asyncio` one.
    read: Callable[[Redis], Any] | None = None
    reply: Any = None

    def block(self, redis: Redis) -> None:
        if self.read:
            with suppress(RedisError):
                self.reply = self.read(redis)
                return
        time.sleep(min(self.seconds, RETRY_SECONDS))


Operation = Generator[Wait, None, T]


def finish(redis: Redis, operation: Operation[T]) -> T:
    """Run an operation on this thread, and return its result."""
    with closing(operation):
        try:
            while True:
                next(operation).block(redis)
        except StopIteration as end:
            result: T = end.value
            return result
