"""Writing to a Redis whose memory is full, so that accepted jobs still reach their outcomes.

Redis never stops a script for memory once it has written, and deleting a missing key counts as a write. So a refused
command is sent again inside a script that begins with such a delete.
"""

import hashlib
from collections.abc import Sequence
from functools import cache
from typing import Any

import redis
from redis.client import Pipeline

from speechfleet.store.keys import PREFIX
from speechfleet.store.redis.errors import Unwritable, recast
from speechfleet.store.redis.scripts import read_lua

#: A key that is never set, so that deleting it is a write that changes nothing.
NO_KEY = f"{PREFIX}nothing"
#: A no-op write that starts a script, so that a full Redis doesn't stop the script. It has no line break, so that line
#: numbers in the script's errors stay right.
_PRELUDE = f"redis.call('DEL', '{NO_KEY}'); "
#: The sources of the scripts that Celery and kombu have registered, by digest.
_registered: dict[str, str] = {}

_Command = tuple[Sequence[Any], dict[str, Any]]


def with_digest(source: str) -> tuple[str, str]:
    return source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


@cache
def with_prelude(source: str) -> tuple[str, str]:
    """A script that runs even on a full Redis, and its digest."""
    return with_digest(_PRELUDE + source)


class FullMemoryRedis(redis.Redis):
    """A client that replays refused commands, pipelines and registered scripts. `run_script` replays our own."""

    def execute_command(self, *args: Any, **options: Any) -> Any:
        try:
            return super().execute_command(*args, **options)  # type: ignore[no-untyped-call]
        except redis.OutOfMemoryError:
            if not _can_replay(args):
                raise
        (reply,) = _replay(self, [(args, options)])
        if isinstance(reply, redis.ResponseError):
            raise reply
        return reply

    def pipeline(self, transaction: Any = True, shard_hint: Any = None) -> Pipeline:
        return _FullMemoryPipeline(self.connection_pool, self.response_callbacks, transaction, shard_hint)

    def register_script(self, script: Any) -> Any:
        registered = super().register_script(script)
        _registered[registered.sha] = script
        return registered


class _FullMemoryPipeline(Pipeline):
    """A pipeline that replays the commands that a full Redis refused.

    A replayed transaction loses its WATCH. At worst kombu then restores a message twice, which the fleet tolerates.
    """

    def parse_response(self, connection: Any, command_name: Any, **options: Any) -> Any:
        reply = super().parse_response(connection, command_name, **options)  # type: ignore[no-untyped-call]
        # A script's error in a transaction is not raised, but listed in the reply to EXEC.
        if command_name == "_" and isinstance(reply, list):
            for each in reply:
                error = recast(each, connection) if isinstance(each, redis.ResponseError) else None
                if isinstance(error, Unwritable):
                    raise error
        return reply

    def execute(self, raise_on_error: bool = True) -> list[Any]:
        commands = self.command_stack
        try:
            replies = super().execute(raise_on_error=False)
        except redis.OutOfMemoryError as error:
            replies = [error] * len(commands)
        except redis.WatchError as error:
            # Raise an outage as itself. Callers retry at once on a WatchError, and would spin until the outage ends.
            if isinstance(error.__context__, Unwritable):
                raise error.__context__ from None
            raise
        for index, reply in enumerate(replies):
            # The commands after a refused one are replayed too, since they may depend on it, as EXPIRE does on HSET.
            if isinstance(reply, redis.OutOfMemoryError):
                if all(_can_replay(args) for args, _ in commands[index:]):
                    client = redis.Redis(connection_pool=self.connection_pool)
                    replies[index:] = _replay(client, commands[index:])
                break
        if raise_on_error:
            self.raise_first_error(commands, replies)  # type: ignore[no-untyped-call]
        return replies


def _can_replay(args: Sequence[Any]) -> bool:
    return args[1] in _registered if args[0] == "EVALSHA" else args[0] != "EVAL"


def _replay(client: Any, commands: Sequence[_Command]) -> list[Any]:
    digests = frozenset(args[1] for args, _ in commands if args[0] == "EVALSHA")
    words: list[Any] = []
    for args, _ in commands:
        words += (len(args), *args)
    replies = client.eval(_replay_script(digests), 0, *words)
    for index, (args, options) in enumerate(commands):
        parse = client.response_callbacks.get(args[0])
        if parse and not isinstance(replies[index], Exception):
            parse_options = {name: value for name, value in options.items() if name != "keys"}
            replies[index] = parse(replies[index], **parse_options)
    return list(replies)


@cache
def _replay_script(digests: frozenset[str]) -> str:
    scripts = "".join(f"['{each}'] = function(KEYS, ARGV)\n{_registered[each]}\nend,\n" for each in digests)
    return f"{_PRELUDE}local scripts = {{{scripts}}}\n{read_lua('replay')}"
