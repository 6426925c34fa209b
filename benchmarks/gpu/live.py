"""Times the final text of many real-time streams, through the Realtime API and one worker with real Parakeet."""

import argparse
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from gpu import models
from gpu.compiled import FUNCTIONS, print_fast_paths, run_until_adopted
from gpu.fleet import busy_shares, open_gpu_testbed
from harness.corpus import Clip
from harness.live_clients import PAUSE_MS, Finals, realtime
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
from harness.report import print_table
from harness.testbed import Testbed

_UNIT = "timed"
#: The Realtime API's default sample rate.
_RATE = 24_000


class Sizes(NamedTuple):
    streams: int = 400
    #: The length of each stream, and of the unmeasured streams that come first.
    seconds: int = 20
    warm_up_seconds: int = 5
    gateway_processes: int = 10
    load_processes: int = 6


_REHEARSAL = Sizes(streams=2, seconds=5, warm_up_seconds=0, gateway_processes=2, load_processes=1)


def print_texts(finals: Sequence[Finals], errors: float, jobs_a_second: float, busy: Sequence[int]) -> None:
    delays = [delay for each in finals for delay in each.delays]
    median, tail = np.percentile(delays, (50, 95))
    lag = np.percentile([lag for each in finals for lag in each.lags], 95)
    rows = [
        [f"Final text after the speech, median of {len(delays):,} turns, s", f"{median:.2f}", "0.5"],
        ["The same, 95th percentile, s", f"{tail:.2f}", ""],
        ["Word errors", f"{errors:.2f}%", ""],
        ["GPU busy", f"{statistics.fmean(busy):.0f}%" if busy else "", ""],
        ["Jobs a second", f"{jobs_a_second:,.1f}", ""],
        [
            "Deltas in mid-turn, for each turn",
            f"{sum(each.partials for each in finals) / len(delays):.2f}",
            "",
        ],
        ["The load generator's own lateness, 95th percentile, ms", f"{1000 * lag:.0f}", ""],
    ]
    print_table(("Measure", "Result", "Target"), rows)


def print_cores(cores: Mapping[str, Sequence[float]]) -> None:
    """A process that is near one whole core is the limit."""
    rows = [
        [name, str(len(each)), f"{sum(each):.2f}", f"{max(each, default=0):.2f}"]
        for name, each in cores.items()
    ]
    print_table(("Cores used by", "Processes", "In all", "The busiest"), rows)


def print_measures(testbed: Testbed, device: str, speech: Sequence[Clip], sizes: Sizes) -> None:
    model = models.recogniser("parakeet", device)
    unit = {
        f"units__{_UNIT}__kind": "parakeet",
        f"units__{_UNIT}__model": model,
        f"units__{_UNIT}__engine": "torch",
    }
    url, gateway = start_server(testbed, "gateway", "--processes", str(sizes.gateway_processes))
    worker = testbed.worker(device=device, job_processes="0" if device == "cpu" else "auto", **unit)
    crowd = crowd_of(url, _UNIT, _RATE, draw_scripts(speech, sizes.streams, sizes.seconds))
    with load_generator(sizes.load_processes) as generator:
        warm_worker(testbed, worker, _UNIT, speech[:1] if device == "cpu" else speech)
        run_until_adopted(
            testbed,
            device,
            FUNCTIONS["parakeet"],
            lambda: testbed.fleet.transcribe(speech[0].path, unit=_UNIT).result(),
        )
        if sizes.warm_up_seconds:
            scripts = draw_scripts(speech, sizes.streams, sizes.warm_up_seconds)
            generator.run(realtime, crowd_of(url, _UNIT, _RATE, scripts).streams)
        groups = {
            "Gateway": gateway.children() or [gateway],
            **worker_groups(testbed, psutil.Process(worker.pid)),
            "Load generator": generator.processes,
        }
        cpu_before = {each: cpu_seconds([each]) for group in groups.values() for each in group}
        jobs_before = count_jobs(testbed)
        with busy_shares(device) as busy:
            finals = generator.run(realtime, crowd.streams)
        # Totals are divided by the time that a stream is open, which gives their rates while all streams are open.
        seconds = statistics.fmean(each.seconds for each in finals)
        cores = {
            name: [(cpu_seconds([each]) - cpu_before[each]) / seconds for each in group]
            for name, group in groups.items()
        }
    print(
        f"{model}: {sizes.streams} live streams of up to {sizes.seconds} s on one worker. "
        f"A delay includes the pause of {PAUSE_MS / 1000:g} s that ends a turn.\n"
    )
    print_texts(finals, crowd.error_rate(finals), (count_jobs(testbed) - jobs_before) / seconds, busy)
    print_cores(cores)
    print_fast_paths(testbed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--speech", type=Path)
    parser.add_argument("--streams", type=int)
    parser.add_argument("--gateway-processes", type=int)
    options = parser.parse_args()
    sizes = _REHEARSAL if options.device == "cpu" else Sizes()
    sizes = sizes._replace(
        streams=options.streams or sizes.streams,
        gateway_processes=options.gateway_processes or sizes.gateway_processes,
    )
    with open_gpu_testbed() as testbed:
        print_measures(testbed, options.device, models.clips(options.speech), sizes)


if __name__ == "__main__":
    main()
