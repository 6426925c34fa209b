"""Operations that wait for Redis or a gateway, written once for both the plain client and the asyncio one.

Such an operation is a generator. Where it would block, it yields a `Wait`, and its caller does the waiting.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

#: The backoff after a blocking read has failed.
RETRY_SECONDS = 0.2


@dataclass
class Wait:
    """A pause of `seconds`, or a blocking read that takes up to that long.

    A read of Redis that fails leaves `reply` unset. The operation's next command then meets the fault, and reports it.
    """

    seconds: float
    #: The blocking read. It must make exactly one call on the client that it is given, which may be an asyncio client.
    read: Callable[[Any], Any] | None = None
    reply: Any = None


Operation = Generator[Wait, None, T]
