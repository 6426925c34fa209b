"""All that needs a GPU, in under 9 minutes, with one Markdown report. A step that fails doesn't stop the others.

make gpu-check [SPEECH=/path/to/speech] [ARGS="--only parakeet whisper"]
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from importlib.metadata import version
from pathlib import Path

import psutil
from harness.report import describe_cpu

from rig import ROOT
from speechfleet.host.gpus import find_gpus

#: Each step, and its share of the check's time. What a step leaves of that goes to those after it.
_STEPS = {
    "tests": 60,
    "fleet": 80,
    "parakeet": 100,
    "whisper": 100,
    "parakeet-engine": 50,
    "whisper-engine": 100,
    "kokoro-engine": 30,
}
_TEST_STEPS = ("tests", "fleet")
_LOG_LINES = 40


@dataclass(frozen=True)
class Outcome:
    name: str
    result: str
    seconds: float
    printed: str
    logged: str


class Step:
    """A process, which starts at once."""

    def __init__(self, name: str, arguments: Sequence[str], folder: Path) -> None:
        self._name, self._started = name, time.monotonic()
        self._files = folder / f"{name}.out", folder / f"{name}.log"
        with self._files[0].open("w") as printed, self._files[1].open("w") as logged:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", *arguments], cwd=ROOT, stdout=printed, stderr=logged
            )

    def finish(self, deadline: float | None) -> Outcome:
        try:
            result = (
                "failed" if self._process.wait(deadline and max(0, deadline - time.monotonic())) else "passed"
            )
        except subprocess.TimeoutExpired:
            result = "ran out of time"
        finally:
            self._kill()
        print(f"{self._name}: {result}", file=sys.stderr, flush=True)
        texts = (path.read_text(errors="replace").strip() for path in self._files)
        return Outcome(self._name, result, time.monotonic() - self._started, *texts)

    def _kill(self) -> None:
        """With the workers and the Redis that it started, which would keep the GPU."""
        if self._process.poll() is None:
            for process in (step := psutil.Process(self._process.pid), *step.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()


def arguments_of(name: str, device: str, speech: Path | None) -> list[str]:
    pytest = ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    if name == "tests":
        # Only these files, since the others import what a kit doesn't have.
        files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.cuda" in path.read_text()]
        return [*pytest, "--continue-on-collection-errors", "-m", "cuda", *map(str, files)]
    if name == "fleet":
        return [*pytest, "tests/gpu/test_fleet.py", f"--device={device}"]
    kind, _, is_engine = name.partition("-")
    return [
        "gpu.engines" if is_engine else "gpu.fleet",
        kind,
        f"--device={device}",
        *([f"--speech={speech.resolve()}"] if speech else []),
    ]


def run_steps(
    names: Sequence[str], device: str, speech: Path | None, seconds: int, folder: Path
) -> Iterator[Outcome]:
    # The clock starts after any download.
    yield Step("fetch", ["gpu.models", device, *names], folder).finish(None)
    deadline = time.monotonic()
    for name in names:
        deadline += seconds * _STEPS[name] / sum(_STEPS[each] for each in names)
        yield Step(name, arguments_of(name, device, speech), folder).finish(deadline)


def write_report(outcomes: Sequence[Outcome], device: str) -> str:
    title = "a rehearsal on the CPU"
    if device != "cpu":
        gpu = find_gpus()[int(device.partition(":")[2])]
        driver = f"{gpu.driver // 1000}.{gpu.driver % 1000 // 10}"
        title = f"{gpu.name}, {gpu.total_bytes / 2**30:.0f} GiB, with a driver for CUDA {driver}"
    libraries = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "transformers", "ctranslate2", "faster-whisper")
    )
    lines = [
        f"## GPU check: {title}",
        "",
        f"{date.today()}. {describe_cpu()}. Python {platform.python_version()}, {libraries}.",
    ]
    lines += [os.environ.get("GPU_CHECK_NOTE", ""), "", "| Step | Result | Seconds |", "|---|---|---|"]
    for each in outcomes:
        counts = (
            f": {each.printed.splitlines()[-1].rpartition(' in ')[0]}"
            if each.name in _TEST_STEPS and each.printed
            else ""
        )
        lines.append(f"| {each.name} | {each.result}{counts.rstrip(': ')} | {each.seconds:.0f} |")
    for each in outcomes:
        if each.name not in _TEST_STEPS and each.printed:
            lines += ["", each.printed]
    for each in outcomes:
        if each.result != "passed":
            tail = f"{each.logged}\n{each.printed}".strip().splitlines()[-_LOG_LINES:]
            lines += ["", f"### {each.name} {each.result}", "", "```", *tail, "```"]
    return "\n".join([*lines, ""])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="cuda:N, or cpu to rehearse")
    parser.add_argument("--speech", type=Path)
    parser.add_argument("--only", nargs="+", choices=_STEPS, default=list(_STEPS))
    parser.add_argument("--seconds", type=int, default=sum(_STEPS.values()), help="for all the steps")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check.md")
    options = parser.parse_args()
    device = "cuda:0" if options.device == "cuda" else options.device
    if device not in ("cpu", *(f"cuda:{index}" for index in range(len(find_gpus())))):
        sys.exit(f"There is no NVIDIA GPU at {device} that CUDA can use. Check nvidia-smi.")
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = list(run_steps(options.only, device, options.speech, options.seconds, Path(scratch)))
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(report := write_report(outcomes, device))
    logs = (f"==== {each.name}\n{each.printed}\n{each.logged}\n" for each in outcomes)
    options.out.with_suffix(".log").write_text("".join(logs))
    print(f"{report}\nThe report is {options.out}, with the whole log beside it.")
    return int(any(each.result != "passed" for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
