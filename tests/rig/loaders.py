"""Function units for workers in tests. A payload says what the function should do."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path


def note(path, line):
    """Append a line to a file, which a test reads with `Site.lines`."""
    with Path(path).open("a") as file:
        file.write(f"{line}\n")


def blocking_payload(folder):
    """A payload whose call adds its pid to the file `ran`, and then waits until the file `go` exists."""
    return {"note": str(folder / "ran"), "until": str(folder / "go")}


def _count_calls(script):
    return len(Path(script["note"]).read_text().split())


class ScriptedFunction:
    """A function unit that acts on the keys of its payload, and returns any other payload as it is."""

    def __init__(self, device, options):
        self.device, self.options = device, options
        self.weights = b"w" * (options.get("mib", 0) * 2**20)

    def __call__(self, payload):
        script = payload if isinstance(payload, dict) else {}
        if "note" in script:
            note(script["note"], script.get("line", os.getpid()))
        if "until" in script:
            while not Path(script["until"]).exists():
                time.sleep(0.02)
        time.sleep(script.get("sleep", 0))
        if "raise" in script:
            raise ValueError(script["raise"])
        if "runtime_error" in script and _count_calls(script) <= script.get("times", 99):
            raise RuntimeError(script["runtime_error"])
        if "outage" in script and _count_calls(script) <= script["outage"]:
            raise ConnectionError("the other end is away")
        if "needs" in script:
            return Path(script["needs"]).read_text()
        if "exit" in script:
            sys.exit(script["exit"])
        if "die" in script:
            os.kill(os.getpid(), signal.SIGKILL)
        if "pool" in script:
            with multiprocessing.Pool(1) as pool:
                return pool.map(abs, script["pool"])
        if "not_json" in script:
            return {1, 2}
        if "unique" in script:
            return [script["unique"], os.urandom(8).hex()]
        if "about" in script:
            return {"device": self.device, "options": self.options, "pid": os.getpid()}
        return payload

    def close(self):
        if "log" in self.options:
            note(self.options["log"], f"close {self.options.get('name')}")


def load(device="cpu", **options):
    if "log" in options:
        note(options["log"], f"load {options.get('name')}")
    if options.get("fails") == "death":
        os.kill(os.getpid(), signal.SIGKILL)
    if "fails" in options:
        raise RuntimeError(options["fails"])
    while "until" in options and not Path(options["until"]).exists():
        time.sleep(0.02)
    return ScriptedFunction(device, options)


def broken(device="cpu"):
    raise OSError("the weights are on a disk that is not mounted")


def mlx_weights(device):
    import mlx.core as mx

    weights = mx.ones(2**25)
    mx.eval(weights)
    return lambda _: (2 * weights).sum().item()


def mlx_gauge(device):
    import mlx.core as mx

    return lambda _: [mx.get_active_memory(), mx.get_cache_memory()]
