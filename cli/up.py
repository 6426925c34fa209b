"""`up`: join or start the supervised fleet, run the gateway and Flower beside it, and follow its log."""

import logging
import socket
import sys
import time
from collections.abc import Callable, Iterator
from typing import IO

from speechfleet.cli.servers import require_extra, wait_for_redis
from speechfleet.cli.terminal import say
from speechfleet.client.embedded import commands
from speechfleet.client.embedded.membership import attach, log_path
from speechfleet.client.embedded.processes import StartFailure, SupervisedProcess
from speechfleet.contract.errors import FleetError
from speechfleet.contract.settings import Settings
from speechfleet.contract.urls import without_secrets
from speechfleet.host.settings_loader import PREFIX, load_settings
from speechfleet.host.tls import server_context
from speechfleet.scheduler.logs import start_logging

PrintLine = Callable[[str], None]

_LOG_POLL_SECONDS = 0.2
_SERVICE_STOP_TIMEOUT_SECONDS = 7


def run_up() -> None:
    settings = load_settings()
    # The gateway checks these too, but its refusal would be lost among the fleet's log lines.
    settings.gateway.check_exposure()
    server_context(settings.gateway)
    print_line = _line_printer(settings)
    wait_for_redis(settings)
    attachment = attach(settings, None, "up")
    services: list[SupervisedProcess] = []
    with log_path(settings.data_dir).open("rb") as log:
        try:
            print_line(f"The fleet is up, on {without_secrets(attachment.redis_url)}. Ctrl-C stops it.")
            services += _start_services(settings, print_line)
            while not (failure := attachment.failure()):
                _copy_new_lines(log)
                services = [each for each in services if _keep_running(each, print_line)]
                time.sleep(_LOG_POLL_SECONDS)
            raise failure
        except KeyboardInterrupt:
            print_line("Stopping.")
        finally:
            for service in services:
                service.terminate()
            for service in services:
                service.wait_or_kill(time.monotonic() + _SERVICE_STOP_TIMEOUT_SECONDS)
            attachment.close()
            _copy_new_lines(log)


def _line_printer(settings: Settings) -> PrintLine:
    """`up` prints its own lines among the fleet's log lines, so they must be JSON when those are."""
    if settings.log_format == "text":
        return say
    start_logging(settings, "up")
    return logging.getLogger(__name__).info


def _start_services(settings: Settings, print_line: PrintLine) -> Iterator[SupervisedProcess]:
    """Start the gateway and Flower. Jobs run without either, so one that can't start is left out."""
    host, port = "127.0.0.1", commands.flower_port()
    flower_url = f"http://{host}:{port}" if _can_start("Flower", "flower", host, port, print_line) else ""
    if _can_start("The gateway", "gateway", settings.gateway.host, settings.gateway.port, print_line):
        variables = {f"{PREFIX}GATEWAY__FLOWER_URL": settings.gateway.flower_url or flower_url}
        yield SupervisedProcess("The gateway", commands.gateway_command(), variables)
    if flower_url:
        print_line(f"Flower is at {flower_url}")
        yield SupervisedProcess("Flower", commands.flower_command(host, port))


def _can_start(name: str, extra: str, host: str, port: int, print_line: PrintLine) -> bool:
    try:
        require_extra(name, extra)
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except FleetError as error:
        print_line(error.message)
        return False
    except (OSError, OverflowError) as error:
        print_line(f"{name} is left out, since it can't listen on port {port}: {error}.")
        return False
    return True


def _keep_running(service: SupervisedProcess, print_line: PrintLine) -> bool:
    """Restart a service if it has exited. Returns False if it keeps exiting at startup, and so won't be restarted."""
    try:
        service.restart_if_exited()
    except StartFailure as error:
        print_line(f"{error}, so it is left out.")
        return False
    return True


def _copy_new_lines(log: IO[bytes]) -> None:
    sys.stderr.buffer.write(log.read())
    sys.stderr.buffer.flush()
