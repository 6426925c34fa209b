"""What the supervisor does: it keeps Redis, the workers and beat running, until its last user has gone."""

import logging
import math
import selectors
import signal
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field

import redis

from speechfleet.client.embedded import commands
from speechfleet.client.embedded.membership import Note, Reply, Role, log_path, send, settings_digest
from speechfleet.client.embedded.processes import StartFailure, Supervised
from speechfleet.contract.errors import FleetError
from speechfleet.contract.settings import Settings
from speechfleet.host.settings_loader import load_settings
from speechfleet.scheduler.logs import start_logging
from speechfleet.store.files.storage import make_folder
from speechfleet.store.fleet.declaration import Declaration
from speechfleet.store.fleet.presence import Presence
from speechfleet.store.jobs.records import Records
from speechfleet.store.redis.client import connect, redis_url, socket_folder, without_secrets

logger = logging.getLogger("speechfleet.supervisor")

_CHECK_SECONDS = 0.5
_BEAT_DELAY_SECONDS = 10
_REDIS_START_SECONDS = 60
#: A job that is cut off keeps its record and runs again, so nobody need wait long for one.
_WORKER_STOP_SECONDS = 2
_IDLE_SECONDS = 0.1
_REDIS_STOP_SECONDS = 20


@dataclass
class _User:
    role: Role | None = None
    unread: bytes = b""
    tied: list[str] = field(default_factory=list)


class Supervisor:
    def __init__(self, settings: Settings, listener: socket.socket, held: dict[str, Supervised]) -> None:
        """`held` has the workers that were started ahead of Redis, by their names."""
        self._held = held
        self._settings = settings
        self._listener = listener
        self._redis = connect(redis_url(settings), retries=0)
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._users: dict[socket.socket, _User] = {}
        self._last_user: socket.socket | None = None
        self._server: Supervised | None = None
        self._processes: dict[str, Supervised] = {}
        self._beat_due = math.inf

    def run(self, redis_server: str, lock: int) -> None:
        try:
            self._accept()
            self._start_redis(redis_server, lock)
            while self._users:
                for key, _ in self._selector.select(_CHECK_SECONDS):
                    assert isinstance(key.fileobj, socket.socket)
                    self._accept() if key.fileobj is self._listener else self._read(key.fileobj)
                for process in filter(None, [self._server, *self._processes.values()]):
                    process.revive()
                self._tend()
        except (StartFailure, OSError, redis.RedisError) as error:
            logger.error("Stopping: %s", error)
            for connection in self._users:
                with suppress(OSError):
                    send(connection, Reply(error=f"{error}; see {log_path(self._settings.data_dir)}."))
        finally:
            self._stop()

    def _start_redis(self, program: str, lock: int) -> None:
        settings = self._settings
        if program:
            folder = settings.data_dir / "redis"
            folder.mkdir(exist_ok=True)
            command = commands.redis_command(program, folder, socket_folder(settings.data_dir) / "redis.sock")
            command += ["--logfile", str(folder / "redis.log")] if settings.log_format == "json" else []
            # It holds the lock too, so that no second server can ever open the same files.
            self._server = Supervised("Redis", command, keep=[lock])
        deadline = time.monotonic() + (_REDIS_START_SECONDS if program else 0)
        while True:
            try:
                make_folder(settings.storage)
                declaration = Declaration(self._redis, settings)
                (declaration.replace_all if program else declaration.publish)()
                # With a Redis of our own, whoever is still listed was killed with the last fleet.
                for worker in Presence(self._redis).workers() if program else ():
                    Presence(self._redis).withdraw(worker.identity.id)
            except redis.ConnectionError as error:
                if not self._server or time.monotonic() > deadline:
                    raise StartFailure(
                        f"no Redis at {without_secrets(redis_url(settings))}: {error}"
                    ) from error
                self._server.revive()
                time.sleep(0.01)
            else:
                return

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        self._users[connection] = _User()
        self._selector.register(connection, selectors.EVENT_READ)

    def _read(self, connection: socket.socket) -> None:
        user = self._users[connection]
        try:
            data = connection.recv(65_536)
        except OSError:
            data = b""
        if not data:
            self._part_with(connection)
            return
        *lines, user.unread = (user.unread + data).split(b"\n")
        for note in map(Note.model_validate_json, lines):
            if note.tie:
                user.tied.append(note.tie)
            if note.role:
                user.role = note.role
                self._provide()
                greeting = Reply(
                    redis_url=redis_url(self._settings),
                    settings_digest=settings_digest(self._settings),
                    lasting=bool(self._roles() & {"up", "worker"}),
                )
                with suppress(OSError):
                    send(connection, greeting)

    def _part_with(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        for job_id in self._users.pop(connection).tied:
            with suppress(redis.RedisError):
                Records(self._redis).cancel(job_id)
        if self._users:
            connection.close()
            self._provide()
        else:
            # Left open until this process ends, which tells the user that nothing is left.
            self._last_user = connection

    def _roles(self) -> set[Role | None]:
        return {user.role for user in self._users.values()}

    def _provide(self) -> None:
        """Start what the present users need."""
        roles = self._roles()
        if self._processes or not ("up" in roles or ("jobs" in roles and "worker" not in roles)):
            return
        # Most commands are over before the first sweep, and beat's start would only slow their worker's.
        delay = 0 if "up" in roles else min(self._settings.residency.sweep_seconds, _BEAT_DELAY_SECONDS)
        self._beat_due = time.monotonic() + delay
        for name, command, variables in commands.own_workers(self._settings):
            process = self._held.pop(name, None) or Supervised(name, command, variables)
            self._processes[name] = process
            process.release()

    def _tend(self) -> None:
        if time.monotonic() >= self._beat_due:
            self._beat_due = math.inf
            self._processes["celery beat"] = Supervised("Beat", commands.beat_command())
        if self._processes and not self._roles() & {"up", "worker"}:
            # Nobody is watching `status`, and no other worker will come, so a job would wait for ever.
            with suppress(redis.RedisError):
                faults = [worker.report and worker.report.fault for worker in Presence(self._redis).workers()]
                if faults and all(faults):
                    raise StartFailure(str(faults[0]))

    def _stop(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._listener.close()
        self._await_idleness()
        processes, deadline = self._processes.values(), time.monotonic() + _WORKER_STOP_SECONDS
        for process in processes:
            process.ask_to_stop()
        while any(each.is_running for each in processes) and time.monotonic() < deadline:
            self._end_fetches()
            time.sleep(0.01)
        for process in processes:
            process.end_by(deadline)
        for process in self._held.values():
            process.end_by(0)
        if self._server:
            self._server.ask_to_stop()
            # Redis obeys a signal only at its next tick, up to a tenth of a second later.
            with suppress(redis.RedisError):
                self._redis.shutdown()
            self._server.end_by(time.monotonic() + _REDIS_STOP_SECONDS)
        folder = socket_folder(self._settings.data_dir)
        for name in ("supervisor.sock", "redis.sock"):
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()

    def _await_idleness(self) -> None:
        """Give the worker a moment to become idle after its last job, since an idle worker stops sooner."""
        deadline = time.monotonic() + _IDLE_SECONDS
        while self._processes and not self._fetches() and time.monotonic() < deadline:
            time.sleep(0.005)

    def _end_fetches(self) -> None:
        """A worker that stops would first wait out its pending fetch, for up to a second."""
        for client in self._fetches():
            with suppress(redis.RedisError):
                self._redis.client_unblock(client)

    def _fetches(self) -> list[int]:
        """The connections to our own Redis on which a worker waits for a message."""
        with suppress(redis.RedisError):
            clients = self._redis.client_list() if self._server else []
            return [int(each["id"]) for each in clients if each["cmd"] == "brpop" and "b" in each["flags"]]
        return []


def supervise(listener: int, lock: int, redis_server: str, held: dict[str, Supervised]) -> None:
    try:
        start_logging(settings := load_settings(), "supervisor")
        supervisor = Supervisor(settings, socket.socket(fileno=listener), held)
    except FleetError as error:
        raise SystemExit(error.message) from None
    supervisor.run(redis_server, lock)
