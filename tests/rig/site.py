"""A user's folder, with its settings, and the real processes that are started from it."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import redis
from celery import Celery

from rig import CACHE, ROOT, until
from speechfleet.client import Fleet
from speechfleet.client.embedded.commands import worker_command
from speechfleet.client.embedded.redis_server import find_redis_server
from speechfleet.store.redis.client import socket_folder

SPEECHFLEET = str(Path(sys.executable).with_name("speechfleet"))
UNITS = """
[units.asr]
model = "openai/whisper-base"
[units.echo]
kind = "function"
loader = "rig.loaders:load"
"""


def redis_server():
    (CACHE / "models").mkdir(parents=True, exist_ok=True)
    return find_redis_server(CACHE)


_GIVEN_PORTS = set()


def free_port():
    """A free port that no earlier call gave, since kombu keeps its connections to a URL until the process ends."""
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        if port not in _GIVEN_PORTS:
            _GIVEN_PORTS.add(port)
            return port


@contextmanager
def captured_events(app):
    """Yield a list that fills with the workers' Celery events, once the first heartbeat shows that it does."""
    events = []
    with app.connection() as connection:
        receiver = app.events.Receiver(connection, handlers={"*": events.append})
        listener = threading.Thread(target=receiver.capture, kwargs={"wakeup": False})
        listener.start()
        try:
            until(lambda: events)
            yield events
        finally:
            receiver.should_stop = True
            listener.join()


class Site:
    """A folder with settings and its own Redis on loopback. With `embedded`, it has no Redis and no redis_url."""

    def __init__(self, folder, top="", tables=UNITS, *, embedded=False, durable=False):
        self.folder = folder
        self.data = folder / "data"
        self.inputs = folder / "inputs"
        self.config = folder / "speechfleet.toml"
        #: The settings of `fleet` and of the commands that `run` runs.
        self.client_config = self.config
        self.data.mkdir()
        self.inputs.mkdir()
        server = redis_server()
        (self.data / "models").symlink_to(CACHE / "models")
        self.env = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "TEST_SITE": str(folder)}
        self.env["PATH"] = f"{Path(server).parent}{os.pathsep}{os.environ['PATH']}"
        self.env |= {"SPEECHFLEET_GATEWAY__PORT": str(free_port()), "FLOWER_PORT": str(free_port())}
        self._started = []
        self._to_close = []
        if not embedded:
            port = free_port()
            self.url = f"redis://127.0.0.1:{port}/0"
            self._redis_command = [server, "--port", str(port), "--bind", "127.0.0.1", "--save", ""]
            if durable:
                self._redis_command += ["--appendonly", "yes"]
            self.redis = self.closing(redis.Redis.from_url(self.url, decode_responses=True))
            self.start_redis()
            top += f'\nredis_url = "{self.url}"'
        self.config.write_text(f'data_dir = "data"\ninput_roots = ["inputs"]\n{top}\n{tables}')
        if not embedded:
            self.fleet = self.closing(Fleet(config=self.config))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in reversed(self._to_close):
            each.close()
        for process in reversed(self._started):
            self.kill(process)
        until(lambda: not self.processes())
        # A long data_dir has its sockets under /tmp, where a killed supervisor leaves them.
        shutil.rmtree(socket_folder(self.data), ignore_errors=True)

    def start_redis(self):
        self.server = self.spawn(*self._redis_command, log="redis")
        until(self._answers)

    def closing(self, thing):
        """Have `thing` closed when the site is, and return it."""
        self._to_close.append(thing)
        return thing

    def spawn(self, *command, log, env=None):
        with (self.folder / f"{log}.log").open("ab") as file:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=self.env | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self._started.append(process)
        return process

    def start(self, *args, log, env=None):
        return self.spawn(SPEECHFLEET, *args, log=log, env=env)

    def worker(self, name="w1", *args, env=None):
        """Start a worker, and wait for it. `args` is nothing, or "--units" and a list with commas.

        The worker gets the command line that `speechfleet worker` would exec, which halves the time to start.
        """
        process = self.spawn(*worker_command(name, args[1].split(",") if args else ()), log=name, env=env)
        until(lambda: f"{name} ready" in self.log(name) and self.status_of(name))
        return process

    def beat(self):
        process = self.start("beat", log="beat")
        until(lambda: self.fleet.status().beat)
        return process

    def gateway(self, key=None, env=None, program=(SPEECHFLEET,)):
        """Start a gateway. Afterwards `base` is its URL, and `http` is a client of it."""
        import httpx2

        self.port = free_port()
        self.base = f"http://127.0.0.1:{self.port}"
        process = self.spawn(*program, "gateway", "--port", str(self.port), log="gateway", env=env)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = self.closing(httpx2.Client(base_url=self.base, headers=headers, timeout=90))
        until(lambda: f"The gateway is at {self.base}" in self.log("gateway"), 60)
        return process

    def go_through_gateway(self):
        """Start a gateway, and make `fleet` and the commands use it with an admin key, in place of Redis."""
        self.gateway(
            env={"SPEECHFLEET_GATEWAY__KEYS__OPS__KEY": "key", "SPEECHFLEET_GATEWAY__KEYS__OPS__ADMIN": "1"}
        )
        self.client_config = self.folder / "client.toml"
        self.client_config.write_text(f'gateway_url = "{self.base}"\napi_key = "key"\ndata_dir = "unused"')
        self.fleet = self.closing(Fleet(config=self.client_config))

    @property
    def client_env(self):
        if self.client_config == self.config:
            return dict(self.env)
        return self.env | {"SPEECHFLEET_CONFIG": str(self.client_config)}

    def resident(self, name="w1"):
        return [each.unit for each in self.status_of(name).resident]

    def status_of(self, name):
        return next((worker for worker in self.fleet.status().workers if worker.name == name), None)

    def kill(self, process):
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def run(self, *args, env=None, stdin=None):
        return subprocess.run(
            [SPEECHFLEET, *map(str, args)],
            cwd=self.folder,
            env=self.client_env | (env or {}),
            input=stdin or "",
            capture_output=True,
            text=True,
            timeout=200,
        )

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def leftovers(self, *job_ids):
        """The files in storage, and the keys that name or hold one of these jobs."""
        readers = {
            "hash": self.redis.hgetall,
            "set": self.redis.smembers,
            "list": lambda key: self.redis.lrange(key, 0, -1),
            "zset": lambda key: self.redis.zrange(key, 0, -1),
        }
        texts = {key: f"{key} {readers.get(self.redis.type(key), str)(key)}" for key in self.redis.keys()}  # noqa: SIM118
        files = [str(path) for path in (self.data / "storage").glob("*/*")]
        return files + [key for key, text in texts.items() if any(job_id in text for job_id in job_ids)]

    def producer(self):
        """A Celery app that knows nothing of the project."""
        app = self.closing(Celery(broker=self.url, backend=self.url, set_as_current=False))
        # Tests poll for results. Celery would unsubscribe during a later garbage collection, when Redis has gone.
        app.backend.result_consumer.consume_from = app.backend.result_consumer.start = lambda *_, **__: None
        return app

    def processes(self):
        """Every live process that descends from this site, however it detached itself."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                ours = process.environ().get("TEST_SITE") == str(self.folder)
                if ours or process.cwd() == str(self.data / "redis"):
                    found.append(process)
        return [process for process in found if process.pid != os.getpid()]

    def _answers(self):
        with suppress(redis.ConnectionError):
            return self.redis.ping()
