"""What `words` and `diarize` cost the host, on a worker with job processes whose networks take no time.

make bench-features SPEECH=/path/to/speech [ARGS="--rounds 1 --only words --minutes 12"]
"""

import gc
import statistics
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import psutil

from harness.corpus import Clip, read_samples, repeated
from harness.measuring import cpu_seconds
from harness.recordings import copies
from harness.report import describe_cpu, options_parser, print_table
from harness.testbed import SPEECHFLEET, Testbed, open_testbed
from rig.parakeet import tiny_parakeet
from speechfleet.contract.limits import PART_SECONDS

_FEATURES = {"plain": {}, "words": {"words": True}, "diarize": {"diarize": True}}
_JOB_PROCESSES = 2
_RECORDINGS = 4
#: The fake Parakeet's arguments: the seconds that it sleeps for each batch, and the seconds of audio in a batch.
_INSTANT = ("0", "3840")


def looped_meetings(speech: Path, minutes: int, path: Path) -> Clip:
    """A WAV that repeats after a whole number of parts, so that the diarizer's networks can be replayed."""
    meetings = sorted((speech / "meetings").glob("*.flac"))
    pcm = b"".join((read_samples(each) * 32_767).astype("<i2").tobytes() for each in meetings)
    part_bytes = 2 * 16_000 * PART_SECONDS
    return repeated(pcm[: len(pcm) // part_bytes * part_bytes], 60 * minutes, path)


def transcribe(testbed: Testbed, recordings: Sequence[Clip], fields: dict[str, bool]) -> list[str]:
    """Returns the jobs' ids once all have their results."""
    jobs = [
        testbed.fleet.transcribe(each.path.as_uri(), unit="asr-parakeet", **fields) for each in recordings
    ]
    if not all(job.result().segments for job in jobs):
        raise RuntimeError("a transcript is empty")
    return [job.id for job in jobs]


def start_worker(testbed: Testbed, recordings: Sequence[Clip]) -> psutil.Process:
    tiny_parakeet(testbed.folder / "tiny")
    settings = {
        "units__asr_parakeet__model": str(testbed.folder / "tiny"),
        "units__diarize__engine": "torch",
        "job_processes": str(_JOB_PROCESSES),
        "residency__coload": "true",
        "device": "cpu",
    }
    testbed.spawn("beat", SPEECHFLEET, "beat")
    worker = testbed.spawn("fake", sys.executable, "-m", "harness.fake_diarizer", *_INSTANT, **settings)
    testbed.warm(worker, partial(transcribe, testbed, recordings[:_JOB_PROCESSES], _FEATURES["diarize"]))
    return psutil.Process(worker.pid)


def measure(
    testbed: Testbed, worker: psutil.Process, recordings: Sequence[Clip], fields: dict[str, bool]
) -> list[float]:
    """Each group of processes' CPU seconds for an audio hour, and then a recording's seconds of finalizing."""
    (device,) = worker.children()
    groups = ([device], device.children(), [worker], [testbed.redis_process], [psutil.Process()])
    before = list(map(cpu_seconds, groups))
    transcribe(testbed, recordings, fields)
    hours = sum(each.seconds for each in recordings) / 3600
    costs = [(cpu_seconds(group) - spent) / hours for group, spent in zip(groups, before, strict=True)]
    # Finalizing is timed by the clock, so it is taken from a job that has the worker to itself.
    (alone,) = transcribe(testbed, recordings[:1], fields)
    return [*costs, testbed.fleet.job(alone).info().timings.finalize]


def main() -> None:
    parser = options_parser(__doc__, list(_FEATURES))
    parser.add_argument("--minutes", type=int, default=30, help="the length of each recording")
    options = parser.parse_args()
    print(f"{describe_cpu()}\n")
    rows = []
    with open_testbed(units=()) as testbed:
        recording = looped_meetings(options.speech, options.minutes, testbed.inputs / "meetings.wav")
        recordings = copies([recording], _RECORDINGS, testbed.inputs / "copies")
        worker = start_worker(testbed, recordings)
        gc.freeze()  # A real client's collector has no torch and transformers to scan.
        for name in options.only:
            rounds = [measure(testbed, worker, recordings, _FEATURES[name]) for _ in range(options.rounds)]
            rows.append([name, *(f"{statistics.median(each):.3f}" for each in zip(*rounds, strict=True))])
    processes = ("Device process", "Job processes", "Parent", "Redis", "Client")
    print_table(("CPU s an audio hour", *processes, "Finalizing a recording, s"), rows)


if __name__ == "__main__":
    main()
