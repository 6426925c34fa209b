"""`up`, `worker`, `beat` and `flower`."""

import importlib.util
import os
import re
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, NoReturn

from speechfleet.cli.terminal import say, usage_error
from speechfleet.client import commands
from speechfleet.client.embedded import Role, attach, log_path
from speechfleet.contract.config import load_settings
from speechfleet.contract.errors import FleetError
from speechfleet.contract.names import find_unit, suggest
from speechfleet.contract.settings import Settings
from speechfleet.store.connection import connect, reaching, without_secrets
from speechfleet.store.faults import NOT_READY

_FOLLOW_SECONDS = 0.2
#: About five seconds, for a Redis that was started at the same moment.
_START_RETRIES = 10


def up() -> None:
    settings = load_settings()
    _wait_for_redis(settings)
    attachment = attach(settings, None, "up")
    with log_path(settings.data_dir).open("rb") as log:
        try:
            say(f"The fleet is up, on {without_secrets(attachment.redis_url)}. Ctrl-C stops it.")
            while not (failure := attachment.failure()):
                _copy_new_lines(log)
                time.sleep(_FOLLOW_SECONDS)
            raise failure
        except KeyboardInterrupt:
            say("Stopping.")
        finally:
            attachment.close()
            _copy_new_lines(log)


def worker(name: str | None, units: str | None) -> NoReturn:
    settings = load_settings()
    if name is not None and not re.fullmatch(r"\w[\w.:@-]*", name):
        raise usage_error(f"{name!r} can't be a worker's name. Use letters, digits and . _ - : @")
    served = []
    for wanted in filter(None, map(str.strip, (units or "").split(","))):
        if (unit := find_unit(wanted, settings.units)) is None:
            raise FleetError("unknown_unit", f"There is no unit {wanted!r}{suggest(wanted, settings.units)}")
        served.append(unit)
    _become(
        settings, "worker", commands.worker_command(name or f"{socket.gethostname()}-{os.getpid()}", served)
    )


def beat() -> NoReturn:
    _become(load_settings(), "service", commands.beat_command())


def flower(host: str, port: int) -> NoReturn:
    if importlib.util.find_spec("flower") is None:
        raise usage_error("Flower is not installed. Install speechfleet with its `flower` extra.")
    if host not in ("localhost", "127.0.0.1", "::1") and not os.environ.get("FLOWER_BASIC_AUTH"):
        raise usage_error(f"Flower on {host} needs a password. Set FLOWER_BASIC_AUTH to user:password.")
    _become(load_settings(), "service", commands.flower_command(host, port))


def _become(settings: Settings, role: Role, command: Sequence[str]) -> NoReturn:
    """Replace this process with Celery, so that signals go straight to it."""
    _wait_for_redis(settings)
    if not settings.redis_url:
        attachment = attach(settings, None, role)
        attachment.connection.set_inheritable(True)
    os.execv(command[0], list(command))


def _wait_for_redis(settings: Settings) -> None:
    for url in filter(None, (settings.redis_url, settings.result_url)):
        # A Redis that is loading or can't write is the right one, and the process will wait for it.
        with reaching(url), suppress(*NOT_READY), connect(url, _START_RETRIES) as redis:
            redis.ping()


def _copy_new_lines(log: IO[bytes]) -> None:
    sys.stderr.buffer.write(log.read())
    sys.stderr.buffer.flush()
