"""Runs all that needs a GPU in 9 minutes, and writes a Markdown report. A failed step doesn't stop the rest.

make gpu-check [SPEECH=/path/to/speech] [ARGS="--only parakeet whisper"]
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from importlib.metadata import version
from pathlib import Path

import psutil

from gpu.compiled import STEP_KINDS
from harness.report import describe_cpu
from rig import ROOT
from speechfleet.host.gpus import find_gpus

#: Each step's share of the check's time. Time that a step doesn't use goes to the later steps.
_STEP_SECONDS = {
    "tests": 60,
    "fleet": 70,
    "whisper-engine": 70,
    "whisper": 80,
    "parakeet-engine": 45,
    "parakeet": 100,
    "live": 55,
    "kokoro-engine": 15,
    "speech": 45,
}
_MODULES = {"live": "gpu.live", "speech": "gpu.speech"}
_TEST_STEPS = ("tests", "fleet")
_MAX_LOG_LINES = 40


@dataclass(frozen=True)
class Outcome:
    name: str
    result: str
    seconds: float
    stdout: str
    stderr: str


class Step:
    """A step of the check, as a process that starts at once. `arguments` are a module and its options."""

    def __init__(self, name: str, arguments: Sequence[str], folder: Path) -> None:
        self._name = name
        self._started = time.monotonic()
        self._files = folder / f"{name}.out", folder / f"{name}.log"
        command = [sys.executable, "-u", "-P", "-m", *arguments]
        # A step that is killed can't delete its temporary files, so they go in the check's own folder.
        env = os.environ | {"TMPDIR": str(folder)}
        with self._files[0].open("w") as stdout, self._files[1].open("w") as stderr:
            self._process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=stdout, stderr=stderr)

    def finish(self, deadline: float | None) -> Outcome:
        timeout = None if deadline is None else max(0, deadline - time.monotonic())
        try:
            result = "passed" if self._process.wait(timeout) == 0 else "failed"
        except subprocess.TimeoutExpired:
            result = "timed out"
        finally:
            self._kill()
        print(f"{self._name}: {result}", file=sys.stderr, flush=True)
        texts = (path.read_text(errors="replace").strip() for path in self._files)
        return Outcome(self._name, result, time.monotonic() - self._started, *texts)

    def _kill(self) -> None:
        """Kill the step and its descendants, since a worker that it started would keep the GPU's memory."""
        if self._process.poll() is None:
            step = psutil.Process(self._process.pid)
            for process in (step, *step.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()


def arguments_of(name: str, device: str, speech: Path | None) -> list[str]:
    pytest = ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    if name == "tests":
        # Collect only the files with CUDA tests, since the others import packages that the kit lacks.
        files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.cuda" in path.read_text()]
        return [*pytest, "--continue-on-collection-errors", "-m", "cuda", *map(str, files)]
    if name == "fleet":
        return [*pytest, "tests/gpu/test_fleet.py", f"--device={device}"]
    kind, _, suffix = name.partition("-")
    program = [_MODULES[name]] if name in _MODULES else ["gpu.engines" if suffix else "gpu.fleet", kind]
    arguments = [*program, f"--device={device}"]
    if speech:
        arguments.append(f"--speech={speech.resolve()}")
    return arguments


def run_steps(
    names: Sequence[str], device: str, speech: Path | None, seconds: int, folder: Path
) -> Iterator[Outcome]:
    # Downloads have no deadline, and don't count against the steps' time.
    yield Step("fetch", ["gpu.models", device, *names], folder).finish(None)
    deadline = time.monotonic()
    shares = {name: seconds * _STEP_SECONDS[name] / sum(map(_STEP_SECONDS.get, names)) for name in names}

    def run(steps: Iterable[str]) -> Iterator[Outcome]:
        nonlocal deadline
        for name in steps:
            deadline += shares[name]
            yield Step(name, arguments_of(name, device, speech), folder).finish(deadline)

    yield from run(name for name in names if name in _TEST_STEPS)
    # Compiling takes one core for minutes and hardly any of the GPU, so it runs beside the steps that don't need it.
    # Like a download, it is done once, and any wait for it doesn't count.
    compiling = Step("compile", ["gpu.compiled", device, *names], folder)
    yield from run(name for name in names if name not in (*_TEST_STEPS, *STEP_KINDS))
    waiting_since = time.monotonic()
    yield compiling.finish(None)
    deadline += time.monotonic() - waiting_since
    yield from run(name for name in names if name in STEP_KINDS)


def format_report(outcomes: Sequence[Outcome], device: str) -> str:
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
        result = each.result
        if each.name in _TEST_STEPS and each.stdout:
            # pytest's last line reads like "12 passed, 1 skipped in 30.00s".
            counts = each.stdout.splitlines()[-1].rpartition(" in ")[0]
            if counts:
                result += f": {counts}"
        lines.append(f"| {each.name} | {result} | {each.seconds:.0f} |")
    for each in outcomes:
        if each.name not in _TEST_STEPS and each.stdout:
            lines += ["", each.stdout]
    for each in outcomes:
        if each.result != "passed":
            tail = f"{each.stderr}\n{each.stdout}".strip().splitlines()[-_MAX_LOG_LINES:]
            lines += ["", f"### {each.name} {each.result}", "", "```", *tail, "```"]
    return "\n".join([*lines, ""])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="cuda:N, or cpu to rehearse")
    parser.add_argument("--speech", type=Path)
    parser.add_argument("--only", nargs="+", choices=_STEP_SECONDS, default=list(_STEP_SECONDS))
    parser.add_argument("--seconds", type=int, default=sum(_STEP_SECONDS.values()), help="for all the steps")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check.md")
    options = parser.parse_args()
    device = "cuda:0" if options.device == "cuda" else options.device
    if device not in ("cpu", *(f"cuda:{index}" for index in range(len(find_gpus())))):
        sys.exit(f"There is no NVIDIA GPU at {device} that CUDA can use. Check nvidia-smi.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        outcomes = list(run_steps(options.only, device, options.speech, options.seconds, Path(scratch)))
    options.out.parent.mkdir(parents=True, exist_ok=True)
    report = format_report(outcomes, device)
    options.out.write_text(report)
    logs = (f"==== {each.name}\n{each.stdout}\n{each.stderr}\n" for each in outcomes)
    options.out.with_suffix(".log").write_text("".join(logs))
    print(f"{report}\nThe report is {options.out}, with the whole log beside it.")
    return int(any(each.result != "passed" for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
