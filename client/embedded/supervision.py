"""The supervisor's main loop, which keeps Redis, the workers and beat running until its last user has gone."""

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
from speechfleet.client.embedded.membership import (
    Role,
    SupervisorReply,
    UserMessage,
    log_path,
    send,
    settings_digest,
)
from speechfleet.client.embedded.processes import StartFailure, SupervisedProcess
from speechfleet.contract.errors import FleetError
from speechfleet.contract.settings import Settings
from speechfleet.contract.urls import without_secrets
from speechfleet.host.settings_loader import load_settings
from speechfleet.scheduler.logs import start_logging
from speechfleet.store.files.storage import make_folder
from speechfleet.store.fleet.declaration import Declaration
from speechfleet.store.fleet.presence import Presence
from speechfleet.store.jobs.records import Records
from speechfleet.store.redis.client import connect, redis_url, socket_folder

logger = logging.getLogger("speechfleet.supervisor")

_CHECK_INTERVAL_SECONDS = 0.5
_MAX_BEAT_DELAY_SECONDS = 10
_REDIS_START_TIMEOUT_SECONDS = 60
#: A worker gets little time to stop, since an interrupted job keeps its record and runs again later.
_WORKER_STOP_TIMEOUT_SECONDS = 2
_IDLE_WAIT_SECONDS = 0.1
_REDIS_STOP_TIMEOUT_SECONDS = 20


@dataclass
class _User:
    role: Role | None = None
    unread: bytes = b""
    jobs_to_cancel: list[str] = field(default_factory=list)


class Supervisor:
    def __init__(
        self, settings: Settings, listener: socket.socket, prestarted: dict[str, SupervisedProcess]
    ) -> None:
        """`prestarted` has the workers that were started ahead of Redis, by their names."""
        self._prestarted = prestarted
        self._settings = settings
        self._listener = listener
        self._redis = connect(redis_url(settings), retries=0)
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._users: dict[socket.socket, _User] = {}
        self._last_user: socket.socket | None = None
        self._redis_server: SupervisedProcess | None = None
        self._processes: dict[str, SupervisedProcess] = {}
        self._beat_due = math.inf

    def run(self, redis_server: str, lock: int) -> None:
        try:
            self._accept()
            self._start_redis(redis_server, lock)
            while self._users:
                for key, _ in self._selector.select(_CHECK_INTERVAL_SECONDS):
                    assert isinstance(key.fileobj, socket.socket)
                    if key.fileobj is self._listener:
                        self._accept()
                    else:
                        self._read(key.fileobj)
                for process in filter(None, [self._redis_server, *self._processes.values()]):
                    process.restart_if_exited()
                self._start_beat_if_due()
                self._check_worker_faults()
        except (StartFailure, OSError, redis.RedisError) as error:
            logger.error("Stopping: %s", error)
            for connection in self._users:
                with suppress(OSError):
                    send(
                        connection,
                        SupervisorReply(error=f"{error}; see {log_path(self._settings.data_dir)}."),
                    )
        finally:
            self._stop()

    def _start_redis(self, program: str, lock: int) -> None:
        """Start Redis, unless `program` is empty because `redis_url` is set, and publish the settings to it."""
        settings = self._settings
        if program:
            folder = settings.data_dir / "redis"
            folder.mkdir(exist_ok=True)
            command = commands.redis_command(program, folder, socket_folder(settings.data_dir) / "redis.sock")
            if settings.log_format == "json":
                command += ["--logfile", str(folder / "redis.log")]
            # Redis inherits the supervisor's file lock, so that no second Redis opens the same data files even if the
            # supervisor dies.
            self._redis_server = SupervisedProcess("Redis", command, pass_fds=[lock])
        deadline = time.monotonic() + (_REDIS_START_TIMEOUT_SECONDS if program else 0)
        while True:
            try:
                make_folder(settings.storage)
                self._publish_settings()
            except redis.ConnectionError as error:
                if not self._redis_server or time.monotonic() > deadline:
                    raise StartFailure(
                        f"no Redis at {without_secrets(redis_url(settings))}: {error}"
                    ) from error
                self._redis_server.restart_if_exited()
                time.sleep(0.01)
            else:
                return

    def _publish_settings(self) -> None:
        declaration = Declaration(self._redis, self._settings)
        if not self._redis_server:
            declaration.publish()
            return
        declaration.replace_all()
        # Any worker still listed in the supervisor's own Redis died with the previous fleet, so it is removed.
        presence = Presence(self._redis)
        for worker in presence.workers():
            presence.withdraw(worker.identity.id)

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
            self._disconnect(connection)
            return
        *lines, user.unread = (user.unread + data).split(b"\n")
        for message in map(UserMessage.model_validate_json, lines):
            if message.tie:
                user.jobs_to_cancel.append(message.tie)
            if message.role:
                user.role = message.role
                self._start_workers_if_needed()
                greeting = SupervisorReply(
                    redis_url=redis_url(self._settings),
                    settings_digest=settings_digest(self._settings),
                    lasting=self._is_lasting(),
                )
                with suppress(OSError):
                    send(connection, greeting)

    def _disconnect(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        for job_id in self._users.pop(connection).jobs_to_cancel:
            with suppress(redis.RedisError):
                Records(self._redis).cancel(job_id)
        if self._users:
            connection.close()
            self._start_workers_if_needed()
        else:
            # The last process to leave waits for its socket to close, to know that the fleet has stopped. So the socket
            # stays open until the supervisor exits.
            self._last_user = connection

    def _roles(self) -> set[Role | None]:
        return {user.role for user in self._users.values()}

    def _is_lasting(self) -> bool:
        """Whether `up` or a `worker` command keeps the fleet running, and not only commands that send jobs."""
        return bool(self._roles() & {"up", "worker"})

    def _start_workers_if_needed(self) -> None:
        roles = self._roles()
        needs_workers = "up" in roles or ("jobs" in roles and "worker" not in roles)
        if self._processes or not needs_workers:
            return
        # Beat starts late: most commands end before the first sweep, and beat's imports would slow the worker's.
        delay = 0 if "up" in roles else min(self._settings.residency.sweep_seconds, _MAX_BEAT_DELAY_SECONDS)
        self._beat_due = time.monotonic() + delay
        for name, command, variables in commands.supervised_workers(self._settings):
            process = self._prestarted.pop(name, None) or SupervisedProcess(name, command, variables)
            self._processes[name] = process
            process.release()

    def _start_beat_if_due(self) -> None:
        if time.monotonic() >= self._beat_due:
            self._beat_due = math.inf
            self._processes["celery beat"] = SupervisedProcess("Beat", commands.beat_command())

    def _check_worker_faults(self) -> None:
        """Stop a fleet that only job commands use if every worker has a device fault, or they would wait for ever."""
        if not self._processes or self._is_lasting():
            return
        with suppress(redis.RedisError):
            faults = [worker.report and worker.report.fault for worker in Presence(self._redis).workers()]
            if faults and all(faults):
                raise StartFailure(str(faults[0]))

    def _stop(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._listener.close()
        self._wait_for_idle_worker()
        processes = self._processes.values()
        deadline = time.monotonic() + _WORKER_STOP_TIMEOUT_SECONDS
        for process in processes:
            process.terminate()
        while any(each.is_running for each in processes) and time.monotonic() < deadline:
            self._unblock_fetches()
            time.sleep(0.01)
        for process in processes:
            process.wait_or_kill(deadline)
        for process in self._prestarted.values():
            process.wait_or_kill(0)
        if self._redis_server:
            self._redis_server.terminate()
            # SHUTDOWN is faster than SIGTERM, which Redis handles only at its next tick, up to 0.1 s later.
            with suppress(redis.RedisError):
                self._redis.shutdown()
            self._redis_server.wait_or_kill(time.monotonic() + _REDIS_STOP_TIMEOUT_SECONDS)
        folder = socket_folder(self._settings.data_dir)
        for name in ("supervisor.sock", "redis.sock"):
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()

    def _wait_for_idle_worker(self) -> None:
        """Give the worker a moment to become idle after its last job, since an idle worker stops sooner."""
        deadline = time.monotonic() + _IDLE_WAIT_SECONDS
        while self._processes and not self._blocked_fetches() and time.monotonic() < deadline:
            time.sleep(0.005)

    def _unblock_fetches(self) -> None:
        """Interrupt the workers' BRPOP calls, which would otherwise delay their exit by up to a second."""
        for client in self._blocked_fetches():
            with suppress(redis.RedisError):
                self._redis.client_unblock(client)

    def _blocked_fetches(self) -> list[int]:
        """The ids of the connections to the supervisor's own Redis on which a worker is blocked in BRPOP."""
        with suppress(redis.RedisError):
            clients = self._redis.client_list() if self._redis_server else []
            return [int(each["id"]) for each in clients if each["cmd"] == "brpop" and "b" in each["flags"]]
        return []


def supervise(listener: int, lock: int, redis_server: str, prestarted: dict[str, SupervisedProcess]) -> None:
    try:
        settings = load_settings()
        start_logging(settings, "supervisor")
        supervisor = Supervisor(settings, socket.socket(fileno=listener), prestarted)
    except FleetError as error:
        raise SystemExit(error.message) from None
    supervisor.run(redis_server, lock)
