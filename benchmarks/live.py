"""Live transcription: its delay, errors and memory, and the CPU time that each stream costs the host.

make bench-live SPEECH=/path/to/speech [ARGS="--only delay crowd"]
"""

import argparse
import asyncio
import itertools
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from harness.corpus import RATE, Clip, error_rate, read_samples, read_set
from harness.live_clients import PAUSE_MS, Finals, Stream, dictation, realtime, wyoming
from harness.live_load import (
    count_jobs,
    crowd_of,
    draw_scripts,
    load_generator,
    start_server,
    warm_worker,
    worker_groups,
)
from harness.measuring import cpu_seconds
from harness.report import describe_cpu, print_table, speech_folder
from harness.testbed import Testbed, open_gateway, open_testbed
from rig.parakeet import tiny_parakeet
from rig.timing import timed_clips
from speechfleet.store.files.joining import joiner_for

_UNIT, _PARAKEET = "asr-fast", "asr-parakeet"
_ROUNDS = 3
#: Each protocol's client, the command that serves it, and its usual sample rate.
_PROTOCOLS = {
    "Realtime": (realtime, "gateway", 24_000),
    "Dictation": (dictation, "gateway", 16_000),
    "Wyoming": (wyoming, "wyoming", 16_000),
}
_COST_STREAMS, _COST_SECONDS = 40, 20


def pcm(samples: np.ndarray) -> bytes:
    return (samples.clip(-1, 1) * 32_767).astype("<i2").tobytes()


def stream(
    url: str, samples: np.ndarray, pace: float = 1, unit: str = _UNIT, pause_ms: int = PAUSE_MS
) -> Finals:
    """Stream the samples at `pace` times real time, followed by a second of silence."""
    recording = pcm(np.append(samples, np.zeros(RATE)))
    return asyncio.run(realtime(Stream(url, unit, [recording], RATE, pause_ms, pace)))


@contextmanager
def open_realtime() -> Iterator[tuple[Testbed, str, psutil.Process]]:
    with open_gateway() as (testbed, http, pid), testbed.fleet.hold(_UNIT):
        transcribe_whole(testbed, np.zeros(RATE))
        yield testbed, str(http.base_url), psutil.Process(pid)


def transcribe_whole(testbed: Testbed, samples: np.ndarray, unit: str = _UNIT) -> str:
    wav = joiner_for("wav", RATE).head(len(samples)) + pcm(samples)
    return testbed.fleet.transcribe(wav, unit=unit, language="en").result().text


def with_noise(samples: np.ndarray, decibels: float) -> np.ndarray:
    """Add pink noise at a signal-to-noise ratio of `decibels`."""
    spectrum = np.fft.rfft(np.random.default_rng(len(samples)).normal(size=len(samples)))
    noise = np.fft.irfft(spectrum / np.sqrt(np.fft.rfftfreq(len(samples), 1 / RATE) + 50), len(samples))
    return samples + noise * samples.std() / noise.std() / 10 ** (decibels / 20)


def delay(speech: Path) -> None:
    ends = {path: words[-1][2] for path, words in timed_clips(speech).items()}
    with open_realtime() as (_, url, _):
        waits = [stream(url, read_samples(path)).times[-1] - end for path, end in [*ends.items()] * _ROUNDS]
    print(f"Final text {statistics.median(waits):.2f} s after the last word, and at most {max(waits):.2f} s.")


def errors(speech: Path) -> None:
    """Score live against whole-file transcripts. Four times real time still leaves room for partial transcripts."""
    clips = read_set(speech / "clips")
    rows = []
    clean = [read_samples(clip.path) for clip in clips]
    sets = {"clean": clean, "noise at 10 dB": [with_noise(each, 10) for each in clean]}
    with open_realtime() as (testbed, url, _):
        for unit, (name, recordings) in itertools.product((_UNIT, _PARAKEET), sets.items()):
            texts = [[transcribe_whole(testbed, samples, unit) for samples in recordings]]
            texts += [
                [stream(url, samples, 4, unit, pause).text for samples in recordings]
                for pause in (PAUSE_MS, 600)
            ]
            rows.append([f"{unit}, {name}", *(f"{error_rate(clips, each):.1f}" for each in texts)])
            print(rows[-1], file=sys.stderr)
    print_table(("Word errors, %", "Sent whole", "Live, pause of 0.3 s", "Pause of 0.6 s"), rows)


def _join_with_pauses(clips: Sequence[Clip]) -> np.ndarray:
    return np.concatenate([np.append(read_samples(clip.path), np.zeros(RATE // 2)) for clip in clips])


def crowd(speech: Path) -> None:
    clips = read_set(speech / "clips")
    with open_realtime() as (_, url, _), load_generator(1) as generator:
        eight = crowd_of(url, _UNIT, RATE, [clips[number::8] for number in range(8)])
        finals = generator.run(realtime, eight.streams)
    waits = [delay for each in finals for delay in each.delays]
    print(
        f"Eight streams, {len(waits)} turns: final text {statistics.median(waits):.2f} s after the speech, "
        f"and at most {max(waits):.2f} s. Word errors {eight.error_rate(finals):.2f}%."
    )


def start_instant_worker(testbed: Testbed, clips: Sequence[Clip]) -> psutil.Process:
    """Start a worker whose Parakeet takes no time, and wait until its job processes are ready."""
    tiny_parakeet(testbed.folder / "tiny")
    settings = {"units__asr_parakeet__model": str(testbed.folder / "tiny"), "job_processes": "2"}
    command = (sys.executable, "-m", "harness.fake_parakeet", "0", "3840")
    worker = testbed.spawn("fake", *command, device="cpu", **settings)
    warm_worker(testbed, worker, _PARAKEET, clips)
    return psutil.Process(worker.pid)


def spent_so_far(testbed: Testbed, server: psutil.Process, worker: psutil.Process) -> dict[str, float]:
    """The milliseconds of CPU time that each part of the fleet has used, and the jobs that have ended."""
    (event_loop,) = (thread for thread in server.threads() if thread.id == server.pid)
    on_loop = event_loop.user_time + event_loop.system_time
    seconds = {
        "Server's event loop": on_loop,
        "Server's threads": cpu_seconds([server]) - on_loop,
        **{name: cpu_seconds(group) for name, group in worker_groups(testbed, worker).items()},
    }
    return {name: 1000 * each for name, each in seconds.items()} | {"Jobs": count_jobs(testbed)}


def cost(speech: Path) -> None:
    """The host's work for a second of one stream, with an engine that takes no time."""
    clips = read_set(speech / "clips")
    scripts = draw_scripts(clips, _COST_STREAMS, _COST_SECONDS)
    rows = []
    with open_testbed(units=()) as testbed, load_generator(1) as generator:
        worker = start_instant_worker(testbed, clips)
        servers = {command: start_server(testbed, command) for command in ("gateway", "wyoming")}
        for name, (client, command, rate) in _PROTOCOLS.items():
            url, server = servers[command]
            spent = partial(spent_so_far, testbed, server, worker)
            streams = crowd_of(url, _PARAKEET, rate, scripts).streams
            asyncio.run(client(Stream(url, _PARAKEET, streams[0].recordings[:1], rate, pace=10)))
            before = spent()
            delays = [delay for each in generator.run(client, streams) for delay in each.delays]
            seconds = sum(each.seconds for each in streams)
            cells = [f"{(amount - before[what]) / seconds:.2f}" for what, amount in spent().items()]
            rows.append([name, *cells, f"{statistics.median(delays):.2f}"])
    print(f"For each second of a stream, with {_COST_STREAMS} at once:\n")
    print_table(("CPU ms", *before, "Median delay, s"), rows)


def hour(speech: Path) -> None:
    """Track memory over an hour of audio, streamed at twelve times real time."""
    sizes = []
    with open_realtime() as (testbed, url, gateway), ThreadPoolExecutor(1) as pool:
        (child,) = psutil.Process(testbed.workers[0].pid).children()
        running = pool.submit(
            stream, url, np.resize(_join_with_pauses(read_set(speech / "clips")), 3600 * RATE), 12
        )
        while not running.done():
            sizes.append([each.memory_info().rss / 2**20 for each in (gateway, child)])
            time.sleep(1)
    sixths = [np.median(each, axis=0) for each in np.array_split(np.array(sizes), 6)]
    print(f"An hour gave {len(running.result().texts)} texts.")
    rows = [
        [name, *(f"{each[at]:.0f}" for each in sixths)]
        for at, name in enumerate(("Gateway", "Worker's child"))
    ]
    print_table(("MiB, up to minute", *map(str, range(10, 61, 10))), rows)


def main() -> None:
    measures = {each.__name__: each for each in (delay, errors, crowd, cost, hour)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=speech_folder)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    options = parser.parse_args()
    print(f"{describe_cpu()}\n")
    for name in options.only:
        measures[name](options.speech)


if __name__ == "__main__":
    main()
