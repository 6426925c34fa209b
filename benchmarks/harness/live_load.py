"""Many live streams at once: what each says, the processes that send them, and the fleet that they go to."""

import asyncio
import math
import multiprocessing
import random
import re
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import psutil
import uvloop

from harness.corpus import Clip, error_rate
from harness.live_clients import Client, Finals, Stream
from harness.measuring import until
from harness.testbed import SPEECHFLEET, Testbed
from speechfleet.store.fleet.metrics import read_totals

#: The silence after each clip, and the time over which the streams begin.
_GAP_SECONDS, _RAMP_SECONDS = 0.5, 2


class Crowd(NamedTuple):
    streams: list[Stream]
    #: What each stream says.
    references: list[Clip]

    def error_rate(self, finals: Sequence[Finals]) -> float:
        return error_rate(self.references, [each.text for each in finals])


def start_server(testbed: Testbed, command: str, *options: str) -> tuple[str, psutil.Process]:
    """Start `speechfleet gateway` or `wyoming` on a free port, and return its URL and its process."""
    process = testbed.spawn(command, SPEECHFLEET, command, "--port", "0", *options)

    def urls() -> list[str]:
        if process.poll() is not None:
            raise RuntimeError(testbed.log(command))
        return re.findall(r" is at (\S+)", testbed.log(command))

    until(urls)
    return urls()[0], psutil.Process(process.pid)


def warm_worker(testbed: Testbed, worker: subprocess.Popen[bytes], unit: str, clips: Sequence[Clip]) -> None:
    """Have the worker load the unit and start its job processes."""

    def send_backlog() -> None:
        for job in [testbed.fleet.transcribe(clip.path, unit=unit) for clip in clips]:
            job.result()

    testbed.warm(worker, send_backlog)


def worker_groups(testbed: Testbed, worker: psutil.Process) -> dict[str, list[psutil.Process]]:
    """The processes behind the server, by their role."""
    (device,) = worker.children()
    return {
        "Device process": [device],
        "Job processes": device.children(),
        "Parent": [worker],
        "Redis": [testbed.redis_process],
    }


def count_jobs(testbed: Testbed) -> float:
    """How many jobs have ended."""
    return sum(read_totals(testbed.redis)["jobs"].values())


def crowd_of(url: str, unit: str, rate: int, scripts: Sequence[Sequence[Clip]]) -> Crowd:
    """A stream for each list of clips."""
    return Crowd(
        [Stream(url, unit, [_recording(clip.path, rate) for clip in script], rate) for script in scripts],
        [Clip(Path(), " ".join(clip.text for clip in script), "en", 0) for script in scripts],
    )


def draw_scripts(clips: Sequence[Clip], count: int, seconds: float) -> list[list[Clip]]:
    """`count` lists of whole clips, in different orders, that each fill `seconds` as nearly as they can."""
    scripts = []
    for seed in range(count):
        script, left = [], seconds
        for clip in random.Random(seed).sample(clips, len(clips)):
            if clip.seconds + _GAP_SECONDS <= left:
                script.append(clip)
                left -= clip.seconds + _GAP_SECONDS
        scripts.append(script)
    return scripts


class LoadGenerator(NamedTuple):
    pool: ProcessPoolExecutor
    processes: list[psutil.Process]

    def run(self, client: Client, streams: Sequence[Stream]) -> list[Finals]:
        """Run all the streams at once, spread over the processes, and return each one's transcripts."""
        size = math.ceil(len(streams) / len(self.processes))
        shares = [streams[at : at + size] for at in range(0, len(streams), size)]
        return [finals for share in self.pool.map(partial(_run_share, client), shares) for finals in share]


@contextmanager
def load_generator(count: int) -> Iterator[LoadGenerator]:
    context = multiprocessing.get_context("spawn")
    # A process takes work only once all have started, so that all streams begin together.
    all_started = context.Barrier(count)
    with ProcessPoolExecutor(count, context, initializer=all_started.wait) as pool:
        list(pool.map(time.sleep, [0] * count))
        yield LoadGenerator(pool, [psutil.Process(each.pid) for each in multiprocessing.active_children()])


def _run_share(client: Client, streams: Sequence[Stream]) -> list[Finals]:
    async def run_one(number: int, stream: Stream) -> Finals:
        await asyncio.sleep(_RAMP_SECONDS * (number + random.random()) / len(streams))
        return await client(stream)

    async def run_all() -> list[Finals]:
        return await asyncio.gather(*(run_one(number, stream) for number, stream in enumerate(streams)))

    return uvloop.run(run_all())


@cache
def _recording(path: Path, rate: int) -> bytes:
    """A clip as 16-bit PCM at `rate`, with silence after it."""
    resampler = av.AudioResampler("s16", "mono", rate)
    with av.open(path) as file:
        frames = [each for frame in (*file.decode(audio=0), None) for each in resampler.resample(frame)]
    silence = np.zeros(round(_GAP_SECONDS * rate), "<i2")
    return np.concatenate([*(frame.to_ndarray()[0] for frame in frames), silence]).tobytes()
