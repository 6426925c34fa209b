"""What a Mac does differently, as far as Linux can run it: MLX, a spawned child, and no parent-death signal."""

import subprocess
import sys

import psutil

from rig import media, until, words
from rig.parakeet import tiny_parakeet
from rig.site import UNITS, Site

SPAWNING = """
import runpy, speechfleet.scheduler.app as app
app.START_METHOD = "spawn"
runpy.run_module("speechfleet.tasks", run_name="__main__", alter_sys=True)
"""
SUPERVISING = """
import time, speechfleet.client.embedded.processes as processes
processes.HAS_DEATH_SIGNAL = False
supervised = processes.SupervisedProcess("sleep", ["sh", "-c", "sleep 600 & wait"])
print(flush=True)
time.sleep(600)
"""


def test_spawned_worker_runs_mlx_and_eviction_gives_all_its_memory_back(tmp_path, sample):
    tiny_parakeet(tmp_path / "parakeet", forced=True)
    tables = f"""{UNITS}
        [units.apple]
        kind = "whisper"
        model = "openai/whisper-tiny"
        engine = "mlx"
        [units.asr-parakeet]
        model = "{tmp_path}/parakeet"
        engine = "mlx"
        [units.weights]
        kind = "function"
        loader = "rig.loaders:mlx_weights"
        [units.gauge]
        kind = "function"
        loader = "rig.loaders:mlx_gauge"
        [residency]
        max_units = 0
    """
    with Site(tmp_path, tables=tables) as site:
        worker = site.spawn(sys.executable, "-P", "-c", SPAWNING, "worker", "w1", log="w1")
        start, _ = site.fleet.call("gauge").result(120).value
        assert any("spawn" in " ".join(each.cmdline()) for each in psutil.Process(worker.pid).children())
        result = site.fleet.transcribe(sample, unit="apple", words=True).result(120)
        assert words(result.text)[:4] == words(media.TEXT)[:4]
        assert result.language == "en"
        assert site.fleet.transcribe(sample, unit="asr-parakeet").result(120).text
        site.fleet.call("weights").result(60)
        assert site.fleet.call("gauge").result(60).value[0] > start + 2 * 10**8
        sizes = {each.unit: each.bytes for each in site.status_of("w1").resident}
        assert min(sizes["apple"], sizes["weights"]) > 10**8
        for unit in ("apple", "asr-parakeet", "weights"):
            site.fleet.evict(unit)
        active, cached = site.fleet.call("gauge").result(60).value
        assert active - start < 2**16
        assert cached == 0
        assert "openai/whisper-tiny, on cpu with mlx" in site.run("doctor").stdout


def test_processes_end_with_their_supervisor_where_the_kernel_does_not_see_to_it():
    with subprocess.Popen([sys.executable, "-c", SUPERVISING], stdout=subprocess.PIPE) as supervisor:
        supervisor.stdout.readline()
        parent = psutil.Process(supervisor.pid)
        until(lambda: len(parent.children(recursive=True)) >= 3)
        descendants = parent.children(recursive=True)
        supervisor.kill()
    until(lambda: not any(map(is_alive, descendants)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
