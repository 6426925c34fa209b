"""What feeding a device costs a worker, how fast it can feed one, and how busy it keeps one. The engine is a fake.

make bench-feeding SPEECH=/path/to/speech [ARGS="--rounds 1 --only cpu long --minutes 20"]
"""

import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from harness.corpus import Clip, read_set
from harness.measuring import cpu_seconds, timed
from harness.recordings import copies, long_mp3
from harness.report import describe_cpu, options_parser, print_table
from harness.testbed import SPEECHFLEET, Testbed, open_testbed
from rig.parakeet import tiny_parakeet

_MEASURES = ("cpu", "long", "short", "busy")
_UNIT = "asr-parakeet"
_JOB_PROCESSES = 2
_SHORT_SECONDS = 20
_CLIPS_A_MINUTE = 25
_FFMPEG = ("ffmpeg", "-nostdin", "-v", "error", "-y")
#: The fake engine's arguments: the seconds that it sleeps for each batch, and the seconds of audio in a batch.
_INSTANT, _SLOW = ("0", "3840"), ("0.75", "400")


@dataclass(frozen=True)
class Inputs:
    #: A long MP3 for each job process.
    long: list[Path]
    #: The audio of one long MP3, cut into short MP3s.
    short: list[Path]
    #: The duration of one long MP3.
    seconds_each: float
    #: FLAC clips in a folder of their own, for `speechfleet batch`.
    clips: list[Clip]


def make_inputs(speech: Path, minutes: int, folder: Path) -> Inputs:
    clips = read_set(speech / "clips")
    talk = long_mp3(clips, 60 * minutes, folder / "talk.mp3")
    cut = ["-c", "copy", "-f", "segment", "-segment_time", str(_SHORT_SECONDS), str(folder / "short%04d.mp3")]
    subprocess.run([*_FFMPEG, "-i", talk.path, *cut], check=True)
    return Inputs(
        [each.path for each in copies([talk], _JOB_PROCESSES, folder / "long")],
        sorted(folder.glob("short*.mp3")),
        talk.seconds,
        copies(clips, _CLIPS_A_MINUTE * minutes, folder / "clips"),
    )


def transcribe(testbed: Testbed, files: Sequence[Path]) -> None:
    jobs = [testbed.fleet.transcribe(file.as_uri(), unit=_UNIT) for file in files]
    if not "".join(job.result().text for job in jobs):
        raise RuntimeError("the transcripts are empty")


@contextmanager
def fake_worker(
    testbed: Testbed, inputs: Inputs, engine_arguments: Sequence[str]
) -> Iterator[psutil.Process]:
    """Start a worker with the fake engine, and wait until its job processes are ready."""
    settings = {
        "units__asr_parakeet__model": str(testbed.folder / "tiny"),
        "job_processes": str(_JOB_PROCESSES),
    }
    worker = testbed.spawn(
        "fake", sys.executable, "-m", "harness.fake_parakeet", *engine_arguments, device="cpu", **settings
    )
    testbed.warm(worker, partial(transcribe, testbed, inputs.short[:16]))
    yield psutil.Process(worker.pid)
    worker.terminate()
    worker.wait()


def cpu_costs(
    testbed: Testbed, worker: psutil.Process, work: Callable[[], object], rounds: int
) -> list[float]:
    """The median CPU seconds of the device process, of the job processes together, of the parent and of Redis."""
    (device,) = worker.children()
    job_processes = device.children()
    if len(job_processes) != _JOB_PROCESSES:
        raise RuntimeError(f"the worker has {len(job_processes)} job processes")
    groups = ([device], job_processes, [worker], [testbed.redis_process])
    costs = []
    for _ in range(rounds):
        before = list(map(cpu_seconds, groups))
        work()
        costs.append([cpu_seconds(group) - spent for group, spent in zip(groups, before, strict=True)])
    return [statistics.median(column) for column in zip(*costs, strict=True)]


def print_cpu_costs(testbed: Testbed, worker: psutil.Process, inputs: Inputs, rounds: int) -> None:
    long = cpu_costs(testbed, worker, partial(transcribe, testbed, inputs.long), rounds)
    short = cpu_costs(
        testbed, worker, partial(testbed.batch, inputs.clips[0].path.parent, "--unit", _UNIT), rounds
    )
    hours = len(inputs.long) * inputs.seconds_each / 3600
    jobs = len(inputs.clips)
    print_table(
        ("CPU time", "Device process", "Job processes", "Parent", "Redis"),
        [
            ["Long MP3s, s an audio hour", *(f"{each / hours:.2f}" for each in long)],
            ["A batch of FLAC clips, ms a job", *(f"{1000 * each / jobs:.2f}" for each in short)],
        ],
    )


def ffmpeg_seconds(files: Sequence[Path], *options: str) -> float:
    """How long ffmpeg takes to decode the files, with as many processes as the worker has job processes."""

    def decode(file: Path) -> None:
        subprocess.run([*_FFMPEG, "-i", file, *options, "-f", "null", "-"], check=True)

    with ThreadPoolExecutor(_JOB_PROCESSES) as pool:
        return timed(lambda: list(pool.map(decode, files)))


def feeding_cells(testbed: Testbed, files: Sequence[Path], seconds: float, rounds: int) -> list[str]:
    times = []
    for _ in range(rounds):
        times.append(
            (
                timed(partial(transcribe, testbed, files)),
                ffmpeg_seconds(files),
                ffmpeg_seconds(files, "-ar", "16000", "-ac", "1"),
            )
        )
        print(*(f"{each:.2f} s" for each in times[-1]), file=sys.stderr, flush=True)
    rates = [f"{seconds / statistics.median(column):.0f}" for column in zip(*times, strict=True)]
    plain, resampled = (f"{statistics.median(each[at] / each[0] for each in times):.2f}" for at in (1, 2))
    return [rates[0], rates[1], plain, rates[2], resampled]


def print_feeding(testbed: Testbed, inputs: Inputs, measures: Sequence[str], rounds: int) -> None:
    rows = []
    if "long" in measures:
        seconds = len(inputs.long) * inputs.seconds_each
        rows.append(["Long", *feeding_cells(testbed, inputs.long, seconds, rounds)])
    if "short" in measures:
        rows.append(["Short", *feeding_cells(testbed, inputs.short, inputs.seconds_each, rounds)])
    print_table(("MP3s", "Audio s per s", "ffmpeg's", "Ratio", "With resampling", "Ratio"), rows)


def busy_share(testbed: Testbed, files: Sequence[Path]) -> float:
    """The share of the time from the first batch's start to the last one's end in which a batch was running."""
    log = testbed.folder / "batches"
    log.unlink(missing_ok=True)
    transcribe(testbed, files)
    spans = [tuple(map(float, line.split())) for line in log.read_text().splitlines()]
    return sum(end - start for start, end in spans) / (spans[-1][1] - spans[0][0])


def print_busy_shares(testbed: Testbed, inputs: Inputs, rounds: int) -> None:
    rows = [
        [name, ", ".join(f"{busy_share(testbed, files):.1%}" for _ in range(rounds))]
        for name, files in (("Long", inputs.long), ("Short", inputs.short * 2))
    ]
    print_table(("Backlog", "Device busy, by round"), rows)


def main() -> None:
    parser = options_parser(__doc__, _MEASURES)
    parser.add_argument(
        "--minutes", type=int, default=60, help="the length of a long file; the other inputs scale with it"
    )
    options = parser.parse_args()
    if not shutil.which("ffmpeg"):
        parser.error("the ffmpeg program is the peer, and must be installed")
    print(f"{describe_cpu()}\n")
    with open_testbed(units=()) as testbed:
        inputs = make_inputs(options.speech, options.minutes, testbed.inputs)
        tiny_parakeet(testbed.folder / "tiny")
        testbed.spawn("beat", SPEECHFLEET, "beat")
        if set(options.only) - {"busy"}:
            with fake_worker(testbed, inputs, _INSTANT) as worker:
                if "cpu" in options.only:
                    print_cpu_costs(testbed, worker, inputs, options.rounds)
                print_feeding(testbed, inputs, options.only, options.rounds)
        if "busy" in options.only:
            with fake_worker(testbed, inputs, _SLOW):
                print_busy_shares(testbed, inputs, options.rounds)


if __name__ == "__main__":
    main()
