"""A Redis and workers for one measurement: the fleet's, or plain Celery's. Both take the same messages."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import redis
from celery import Celery
from celery.result import AsyncResult

from speechfleet.client import Fleet
from speechfleet.client.embedded.redis_server import find_redis_server

HERE = Path(__file__).resolve().parent
UNITS = "abc"
SPEECHFLEET = str(Path(sys.executable).with_name("speechfleet"))
#: A worker is quiet when it uses less than this share of a core for this long.
_QUIET_SHARE, _QUIET_SECONDS = 0.1, 1


def until(condition: Callable[[], object], seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.01)


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    return sum(times.user + times.system for times in (each.cpu_times() for each in processes))


def family(worker: subprocess.Popen[bytes]) -> list[psutil.Process]:
    """Its parent, its device process and its job processes."""
    return [parent := psutil.Process(worker.pid), *parent.children(recursive=True)]


def mebibytes_at_peak(status: str) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


class Stand:
    def __init__(self, stack: ExitStack, max_wait: float, units: Sequence[str]) -> None:
        self._stack = stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        #: Workers read its files in place.
        self.inputs = self.folder / "inputs"
        self.inputs.mkdir()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"redis://127.0.0.1:{port}/0"
        (cache := HERE.parent / "build" / "test-cache").mkdir(parents=True, exist_ok=True)
        server = self.spawn(
            "redis", find_redis_server(cache), "--port", str(port), "--bind", "127.0.0.1", "--save", ""
        )
        self.redis_process = psutil.Process(server.pid)
        self.redis = stack.enter_context(
            redis.Redis.from_url(self.url, decode_responses=True, socket_timeout=None)
        )
        until(lambda: "Ready to accept" in self.log("redis"))
        tables = "".join(f'[units.{unit}]\nkind = "function"\nloader = "sleeper:load"\n' for unit in units)
        (config := self.folder / "speechfleet.toml").write_text(
            f'redis_url = "{self.url}"\ndata_dir = "data"\ninput_roots = ["inputs"]\n'
            f"[residency]\ncoload = false\n[arbiter]\nmax_wait_seconds = {max_wait}\n{tables}"
        )
        self.fleet = stack.enter_context(Fleet(config=config))
        self.celery = stack.enter_context(Celery(broker=self.url, backend=self.url, set_as_current=False))
        # With no backend it subscribes to nothing, so that a flood's results cost the workers no processor.
        self._sender = stack.enter_context(Celery(broker=self.url, set_as_current=False))
        self.workers: list[subprocess.Popen[bytes]] = []

    def worker(self, *, plain: bool, prefetch: int = 4, **settings: str) -> subprocess.Popen[bytes]:
        name = f"w{len(self.workers) + 1}"
        if plain:
            queues = ",".join(f"unit.{unit}" for unit in UNITS)
            command = ["-m", "celery", "-A", "plain_celery", "worker", "-c", "1", "-n", name, "-Q", queues]
            quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
            process = self.spawn(name, sys.executable, *command, f"--prefetch-multiplier={prefetch}", *quiet)
        else:
            command = [SPEECHFLEET, "worker", "--name", name]
            process = self.spawn(name, *command, **settings)

        self.workers.append(process)

        def is_ready() -> bool:
            if process.poll() is not None:
                raise RuntimeError(self.log(name))
            return self.redis.info("clients")["blocked_clients"] >= len(self.workers) or self.loads() > 0

        until(is_ready)
        return process

    @staticmethod
    def warm(worker: subprocess.Popen[bytes], backlog: Callable[[], object]) -> None:
        """A unit's first backlog starts the job processes, which are ready once they have gone quiet."""
        backlog()
        processes = family(worker)

        def is_quiet() -> bool:
            before = cpu_seconds(processes)
            time.sleep(_QUIET_SECONDS)
            return cpu_seconds(processes) - before < _QUIET_SHARE * _QUIET_SECONDS

        until(is_quiet)
        job_processes = [each for child in processes[0].children() for each in child.children()]
        before = cpu_seconds(job_processes)
        backlog()
        if job_processes and cpu_seconds(job_processes) == before:
            raise RuntimeError("the job processes have started, but take no jobs")

    def batch(self, source: Path, *options: str) -> Path:
        """Run the `speechfleet batch` command. Returns the new folder that has its outputs."""
        out = Path(tempfile.mkdtemp(dir=self.folder))
        if self.spawn("batch", SPEECHFLEET, "batch", str(source), "--out", str(out), *options).wait():
            raise RuntimeError(self.log("batch"))
        return out

    def send(self, unit: str, seconds: float = 0, *, awaited: bool = True) -> AsyncResult:
        app = self.celery if awaited else self._sender
        return app.send_task(
            "speechfleet.call", kwargs={"unit": unit, "payload": seconds}, queue=f"unit.{unit}"
        )

    def has_result(self, job_id: str) -> bool:
        return bool(self.redis.exists(f"celery-task-meta-{job_id}"))

    def started(self, job_id: str) -> float:
        """When the model began the job, once it has ended."""
        until(lambda: self.has_result(job_id))
        return self.celery.backend.get_task_meta(job_id)["result"]["value"]

    @staticmethod
    def peak_mebibytes(worker: subprocess.Popen[bytes]) -> float:
        """Of all its processes together, on Linux."""
        return sum(mebibytes_at_peak(Path(f"/proc/{each.pid}/status").read_text()) for each in family(worker))

    def loads(self) -> int:
        with suppress(FileNotFoundError):
            return len((self.folder / "loads").read_text().split())
        return 0

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text()

    def spawn(self, name: str, *command: str, **settings: str) -> subprocess.Popen[bytes]:
        env = {key: value for key, value in os.environ.items() if not key.startswith("SPEECHFLEET_")}
        env |= {"PYTHONPATH": str(HERE), "PLAIN_REDIS_URL": self.url}
        env |= {f"SPEECHFLEET_{name.upper()}": value for name, value in settings.items()}
        log = self._stack.enter_context((self.folder / f"{name}.log").open("wb"))
        process = subprocess.Popen(
            command, cwd=self.folder, env=env, stdout=log, stderr=log, start_new_session=True
        )
        self._stack.callback(process.wait)
        self._stack.callback(kill, process)
        return process


def kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:  # The id of one that has ended may be another's by now.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def stand(max_wait: float = 30, units: Sequence[str] = UNITS) -> Iterator[Stand]:
    with ExitStack() as stack:
        yield Stand(stack, max_wait, units)
