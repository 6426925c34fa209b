"""Joining the fleet that runs under a `data_dir`, and starting its supervisor if there is none.

A *user* is a process that needs the fleet, and holds a socket to the supervisor. The kernel closes the socket however
the process ends, so the supervisor always learns when its last user has gone.
"""

import fcntl
import hashlib
import json
import os
import select
import socket
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from speechfleet.client.embedded.commands import supervised_workers
from speechfleet.client.embedded.redis_server import find_redis_server
from speechfleet.contract.capacity import check_capacity
from speechfleet.contract.errors import FleetUnreachable
from speechfleet.contract.settings import Settings
from speechfleet.host.settings_loader import CONFIG_VARIABLE, config_path
from speechfleet.store.redis.client import make_private, socket_folder

#: What a process needs of the fleet that it joins. `up` needs every process, `jobs` a worker, and `records` only Redis.
#: `worker` and `service` (beat or Flower) are themselves part of the fleet. `guest` joins only a fleet that is running.
Role = Literal["up", "jobs", "worker", "service", "records", "guest"]

_ROLES_WITH_WORKERS = ("up", "jobs")
_JOIN_TIMEOUT_SECONDS = 120
_LEAVE_TIMEOUT_SECONDS = 30


class UserMessage(BaseModel):
    """A JSON line that a process which uses the fleet sends to the supervisor."""

    role: Role | None = None
    #: The id of a job for the supervisor to cancel when this user disconnects.
    tie: str | None = None


class SupervisorReply(BaseModel):
    """A JSON line from the supervisor: its greeting to a new user, or the reason why it is stopping."""

    error: str | None = None
    redis_url: str = ""
    settings_digest: str = ""
    #: Whether `up` or a `worker` command keeps the fleet running after the commands that send jobs have exited.
    lasting: bool = False


def settings_digest(settings: Settings) -> str:
    relevant = (
        settings.units,
        settings.device,
        settings.threads,
        settings.job_processes,
        settings.input_roots,
        settings.residency,
    )
    units = [unit.model_dump() for unit in settings.units.values()]
    return hashlib.sha256(repr((relevant, units)).encode()).hexdigest()


def log_path(data_dir: Path) -> Path:
    return data_dir / "fleet.log"


class Attachment:
    """A user's connection to the supervisor, which keeps the embedded fleet running until it is closed."""

    def __init__(self, connection: socket.socket, greeting: SupervisorReply) -> None:
        self.redis_url = greeting.redis_url
        self.lasting = greeting.lasting
        self.connection = connection
        self._lock = threading.Lock()
        self._failure: FleetUnreachable | None = None
        # A finalizer also runs at interpreter exit, which covers a caller that never closes its `Fleet`.
        self.close = weakref.finalize(self, _leave, connection, os.getpid())

    def cancel_on_disconnect(self, job_id: str) -> None:
        with suppress(OSError):
            send(self.connection, UserMessage(tie=job_id))

    def failure(self) -> FleetUnreachable | None:
        """Why the supervisor stopped, if it has."""
        with self._lock:
            if not self._failure and self.close.alive and select.select([self.connection], [], [], 0)[0]:
                reply = _receive(self.connection)
                self._failure = _unreachable(reply.error if reply and reply.error else "it was stopped.")
            return self._failure


def attach(settings: Settings, config: str | os.PathLike[str] | None, role: Role) -> Attachment:
    folder = socket_folder(settings.data_dir)
    deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        connection = _connect(folder)
        if connection is None and role == "guest":
            raise FleetUnreachable(
                "unreachable", "No fleet is running. Start `speechfleet up`, or set redis_url."
            )
        if connection is None and role in _ROLES_WITH_WORKERS:
            check_capacity(settings, list(settings.units), {})
        is_new_supervisor = connection is None
        if is_new_supervisor:
            try:
                connection = _start_supervisor(settings, config, folder, role)
            except OSError as error:
                raise _unreachable(f"{error}. Check data_dir.") from error
        if connection:
            greeting = _greet(connection, role)
            if greeting and not greeting.error:
                if role in _ROLES_WITH_WORKERS and not greeting.lasting:
                    _warn_of_other_settings(settings, greeting)
                return Attachment(connection, greeting)
            connection.close()
            if greeting and greeting.error:
                raise _unreachable(greeting.error)
            if is_new_supervisor:
                raise _unreachable(f"see {log_path(settings.data_dir)}.")
        # Another supervisor holds the lock, and is either about to listen or shutting down.
        time.sleep(0.02)
    raise _unreachable(f"an earlier one under {settings.data_dir} hasn't ended.")


def send(connection: socket.socket, message: BaseModel) -> None:
    connection.sendall(message.model_dump_json().encode() + b"\n")


def _unreachable(reason: str) -> FleetUnreachable:
    return FleetUnreachable("unreachable", f"The embedded fleet can't run: {reason}")


def _warn_of_other_settings(settings: Settings, greeting: SupervisorReply) -> None:
    if greeting.settings_digest != settings_digest(settings):
        print(
            f"Joining the fleet that already runs under {settings.data_dir}, whose settings differ from these.",
            file=sys.stderr,
        )


def _connect(folder: Path) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        if folder.lstat().st_uid != os.getuid():
            raise PermissionError(folder)
        connection.connect(str(folder / "supervisor.sock"))
    except OSError:
        connection.close()
        return None
    return connection


def _greet(connection: socket.socket, role: Role) -> SupervisorReply | None:
    with suppress(OSError):
        send(connection, UserMessage(role=role))
    return _receive(connection)


def _receive(connection: socket.socket) -> SupervisorReply | None:
    with suppress(OSError), connection.makefile("rb", buffering=0) as lines:
        if line := lines.readline():
            return SupervisorReply.model_validate_json(line)
    return None


def _leave(connection: socket.socket, pid: int) -> None:
    """Disconnect, and wait for the supervisor to close its end. The last one to leave waits for the fleet to stop."""
    with connection, suppress(OSError):
        # A forked child shares the socket, and must not shut it down for its parent.
        if os.getpid() == pid:
            connection.shutdown(socket.SHUT_WR)
            connection.settimeout(_LEAVE_TIMEOUT_SECONDS)
            while connection.recv(4096):
                continue


def _start_supervisor(
    settings: Settings, config: str | os.PathLike[str] | None, folder: Path, role: Role
) -> socket.socket | None:
    """Start a supervisor and return a connection to it, or None if another supervisor holds the lock.

    The connection is made before the supervisor starts, since a supervisor with no user exits.
    """
    data_dir = settings.data_dir
    data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    redis_server = "" if settings.redis_url else find_redis_server(data_dir)
    with (data_dir / "fleet.lock").open("w") as lock, socket.socket(socket.AF_UNIX) as listener:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        make_private(folder)
        (folder / "supervisor.sock").unlink(missing_ok=True)
        listener.bind(str(folder / "supervisor.sock"))
        listener.listen(128)
        connection = _connect(folder)
        file = config_path(config)
        inherited = (listener.fileno(), lock.fileno())
        workers = supervised_workers(settings) if role in _ROLES_WITH_WORKERS else []
        arguments = [*map(str, inherited), redis_server, json.dumps(workers)]
        log_path(data_dir).write_bytes(b"")
        with log_path(data_dir).open("ab") as log:
            supervisor = subprocess.Popen(
                [sys.executable, "-P", "-m", "speechfleet.client.embedded.supervisor", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | ({CONFIG_VARIABLE: str(file)} if file else {}),
                pass_fds=inherited,
                # Ctrl-C must stop only this command, since the fleet may have other users.
                start_new_session=True,
            )
    threading.Thread(target=supervisor.wait, daemon=True).start()
    return connection
