"""The latency that the gateway adds, its fairness between keys, and how it handles 200 callers and a large upload.

make bench-gateway SPEECH=/path/to/speech [ARGS="--only upload"]
"""

import argparse
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from harness.measuring import mebibytes_at_peak, until
from harness.report import speech_folder
from harness.testbed import open_gateway
from speechfleet.client import Fleet

ROUTE = "/v1/audio/transcriptions"
FIELDS = {"model": "asr-fast", "language": "en"}
UPLOAD_PROGRAM = """
import sys
from speechfleet.client import Fleet
Fleet(gateway_url=sys.argv[1]).transcribe(sys.argv[2]).delete()
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


def shortest_clip(speech: Path) -> bytes:
    return min((speech / "clips").glob("*.flac"), key=lambda path: path.stat().st_size).read_bytes()


def latency(speech: Path) -> None:
    """Time one clip by the client and by OpenAI's route. The worker's time is subtracted, since it is noisy."""
    clip = shortest_clip(speech)
    with open_gateway() as (testbed, http, _):

        def directly() -> str:
            job = testbed.fleet.transcribe(clip, unit="asr-fast", language="en")
            job.result()
            return job.id

        sides = {
            "client": directly,
            "gateway": lambda: http.post(ROUTE, data=FIELDS, files={"file": clip}).headers["x-request-id"],
        }
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
        for _ in range(60):
            for name, send in sides.items():
                start = time.perf_counter()
                job_id = send()
                total = time.perf_counter() - start
                info = testbed.fleet.job(job_id).info()
                times[name].append((total, total - (info.ended - info.started)))
                time.sleep(0.1)
    for name, own in times.items():
        total, outside = 1000 * np.median(own, axis=0)
        print(f"{name}: {total:.0f} ms, of which {outside:.1f} ms outside the worker")


def transports(speech: Path) -> None:
    """Time the Python client on Redis and through the gateway, with the worker's own time subtracted."""
    clip = shortest_clip(speech)
    with open_gateway() as (testbed, http, _), Fleet(gateway_url=str(http.base_url)) as remote:
        for title, send in {
            "A no-op job": lambda fleet: fleet.call("a", 0),
            "The shortest clip": lambda fleet: fleet.transcribe(clip, unit="asr-fast", language="en"),
        }.items():
            times: dict[Fleet, list[float]] = {testbed.fleet: [], remote: []}
            for fleet in [*times] * 60:
                start = time.perf_counter()
                job = send(fleet)
                job.result()
                total = time.perf_counter() - start
                info = job.info()
                times[fleet].append(1000 * (total - (info.ended - info.started)))
                time.sleep(0.1)
            print(
                f"{title}, on Redis and through the gateway:",
                *(f"{np.median(each):.1f} ms" for each in times.values()),
            )
        for size in (10**7, 10**9):
            path = testbed.folder / "large.wav"
            with path.open("wb") as file:
                file.truncate(size)
            command = [sys.executable, "-P", "-c", UPLOAD_PROGRAM, str(http.base_url), str(path)]
            peak = int(subprocess.check_output(command)) / 1024
            print(f"The client's peak memory with an upload of {size:,} bytes: {peak:.0f} MiB")


def fairness(speech: Path) -> None:
    """Time one key's job behind another key's 5,000, on a recogniser that is already running."""
    clip = shortest_clip(speech)
    keys = {f"gateway__keys__{name}__key": name for name in ("large", "small")}
    with open_gateway(**keys) as (testbed, http, _):
        large, small = (Fleet(gateway_url=str(http.base_url), api_key=name) for name in ("large", "small"))
        testbed.fleet.evict(hold=3600)
        for _ in range(5000):
            large.transcribe(clip, unit="asr-fast", language="en")
        testbed.fleet.evict(hold=0.001)
        until(lambda: large.jobs(state="succeeded", limit=1))
        for _ in range(5):
            time.sleep(3)
            job = small.transcribe(clip, unit="asr-fast", language="en")
            job.result()
            own = job.info()
            size = testbed.fleet.status().workers[0].resident[0].batch_size
            others = large.jobs(state="succeeded", limit=1000) + large.jobs(state="running")
            passed = sum(own.created < each.started < own.started for each in others)
            print(
                f"Started after {own.started - own.created:.1f} s and {passed} other jobs, and ended after",
                f"{own.ended - own.created:.1f} s. Its batch took {own.timings.decode:.1f} s,",
                f"with room for {size} windows.",
            )


def crowd(speech: Path) -> None:
    clip = shortest_clip(speech)
    for limits in ({}, {"admission__max_active": "20", "admission__timeout_seconds": "2"}):
        with open_gateway(**limits) as (_, http, _), ThreadPoolExecutor(200) as callers:
            replies = [
                callers.submit(http.post, ROUTE, data=FIELDS, files={"file": clip}) for _ in range(200)
            ]
            print(
                f"200 callers, {limits or 'no limits'}:",
                Counter(each.result().status_code for each in replies),
            )


def upload(_: Path) -> None:
    with open_gateway() as (testbed, http, pid):
        for size in (10**7, 10**9):
            with (testbed.folder / "large").open("wb+") as file:
                file.truncate(size)
                status = http.post("/v1/jobs", files={"file": file}).status_code
            peak = mebibytes_at_peak(Path(f"/proc/{pid}/status").read_text())
            print(f"After {size:,} bytes ({status}): {peak:.0f} MiB at its peak")


def main() -> None:
    measures = {each.__name__: each for each in (latency, transports, fairness, crowd, upload)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=speech_folder)
    parser.add_argument("--only", choices=measures)
    options = parser.parse_args()
    for name, measure in measures.items():
        if options.only in (None, name):
            measure(options.speech)


if __name__ == "__main__":
    main()
