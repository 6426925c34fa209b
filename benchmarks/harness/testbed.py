"""A Redis and workers for one measurement. The workers are speechfleet's or plain Celery's, on the same messages."""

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

import httpx2
import psutil
import redis
from celery import Celery
from celery.result import AsyncResult

from harness.measuring import cpu_seconds, mebibytes_at_peak, until, worker_processes
from rig import CACHE, ROOT
from speechfleet.client import Fleet
from speechfleet.client.embedded.redis_server import find_redis_server

UNITS = "abc"
SPEECHFLEET = str(Path(sys.executable).with_name("speechfleet"))
#: A worker counts as idle once it has used less than this share of a core for this long.
_IDLE_CORE_SHARE, _IDLE_SECONDS = 0.1, 1


class Testbed:
    def __init__(self, stack: ExitStack, max_wait: float, units: Sequence[str]) -> None:
        self._stack = stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        #: The one folder in `input_roots`, so workers read its files without an upload.
        self.inputs = self.folder / "inputs"
        self.inputs.mkdir()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"redis://127.0.0.1:{port}/0"
        CACHE.mkdir(parents=True, exist_ok=True)
        server = self.spawn(
            "redis", find_redis_server(CACHE), "--port", str(port), "--bind", "127.0.0.1", "--save", ""
        )
        self.redis_process = psutil.Process(server.pid)
        self.redis = stack.enter_context(
            redis.Redis.from_url(self.url, decode_responses=True, socket_timeout=None)
        )
        until(lambda: "Ready to accept" in self.log("redis"))
        fake_model = 'kind = "function"\nloader = "harness.fake_model:load"'
        tables = "".join(f"[units.{unit}]\n{fake_model}\n" for unit in units)
        config = self.folder / "speechfleet.toml"
        config.write_text(
            f'redis_url = "{self.url}"\ndata_dir = "data"\ninput_roots = ["inputs"]\n'
            f"[residency]\ncoload = false\n[arbiter]\nmax_wait_seconds = {max_wait}\n{tables}"
        )
        self.fleet = stack.enter_context(Fleet(config=config))
        self.celery = stack.enter_context(Celery(broker=self.url, backend=self.url, set_as_current=False))
        # An app with no backend subscribes to no results, so a flood of jobs takes no CPU from the workers.
        self._sender = stack.enter_context(Celery(broker=self.url, set_as_current=False))
        self.workers: list[subprocess.Popen[bytes]] = []

    def worker(self, *, plain: bool = False, prefetch: int = 4, **settings: str) -> subprocess.Popen[bytes]:
        """Start a worker and wait until it fetches jobs. With `plain`, it is a plain Celery worker."""
        name = f"w{len(self.workers) + 1}"
        if plain:
            queues = ",".join(f"unit.{unit}" for unit in UNITS)
            command = ["-m", "celery", "-A", "peers.plain_celery", "worker"]
            command += ["-c", "1", "-n", name, "-Q", queues]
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
        """Run `backlog` to start the job processes, wait until they are idle, and check that they take jobs."""
        backlog()
        processes = worker_processes(worker)

        def is_idle() -> bool:
            before = cpu_seconds(processes)
            time.sleep(_IDLE_SECONDS)
            return cpu_seconds(processes) - before < _IDLE_CORE_SHARE * _IDLE_SECONDS

        until(is_idle)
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
        """Wait for a job of the fake model to end, and return the time at which the model began it."""
        until(lambda: self.has_result(job_id))
        return self.celery.backend.get_task_meta(job_id)["result"]["value"]

    @staticmethod
    def peak_mebibytes(worker: subprocess.Popen[bytes]) -> float:
        """The sum of the peak memory of each of the worker's processes. Linux only."""
        return sum(
            mebibytes_at_peak(Path(f"/proc/{each.pid}/status").read_text())
            for each in worker_processes(worker)
        )

    def loads(self) -> int:
        """How many times any worker has loaded the fake model."""
        with suppress(FileNotFoundError):
            return len((self.folder / "loads").read_text().split())
        return 0

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text()

    def spawn(self, name: str, *command: str, **settings: str) -> subprocess.Popen[bytes]:
        env = {key: value for key, value in os.environ.items() if not key.startswith("SPEECHFLEET_")}
        env |= {"PYTHONPATH": str(ROOT / "benchmarks"), "PLAIN_REDIS_URL": self.url}
        env |= {f"SPEECHFLEET_{name.upper()}": value for name, value in settings.items()}
        log = self._stack.enter_context((self.folder / f"{name}.log").open("wb"))
        process = subprocess.Popen(
            command, cwd=self.folder, env=env, stdout=log, stderr=log, start_new_session=True
        )
        self._stack.callback(process.wait)
        self._stack.callback(kill, process)
        return process


def kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:  # The pid of an ended process may have been reused.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def open_testbed(max_wait: float = 30, units: Sequence[str] = UNITS) -> Iterator[Testbed]:
    with ExitStack() as stack:
        yield Testbed(stack, max_wait, units)


@contextmanager
def open_gateway(**settings: str) -> Iterator[tuple[Testbed, httpx2.Client, int]]:
    """A testbed with a worker and a gateway. Yields it with an HTTP client of the gateway, and the gateway's pid."""
    small_models = {f"units__{unit}__model": "openai/whisper-base" for unit in ("asr", "asr_large")}
    small_models["units__llm__model"] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with open_testbed() as testbed:
        testbed.worker(**small_models | settings)
        process = testbed.spawn("gateway", SPEECHFLEET, "gateway", "--port", "0", **settings)
        until(lambda: "http" in testbed.log("gateway"))
        url = re.findall(r"http://\S+", testbed.log("gateway"))[0]
        with httpx2.Client(base_url=url, timeout=600, limits=httpx2.Limits(max_connections=None)) as http:
            yield testbed, http, process.pid
