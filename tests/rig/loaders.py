"""Function units for workers in tests. A payload says what the function should do."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path


def note(path, line):
    with Path(path).open("a") as file:
        file.write(f"{line}\n")


class Obedient:
    def __init__(self, device, options):
        self.device, self.options = device, options
        self.weights = b"w" * (options.get("mib", 0) * 2**20)

    def __call__(self, payload):
        order = payload if isinstance(payload, dict) else {}
        if "note" in order:
            note(order["note"], order.get("line", os.getpid()))
        if "until" in order:
            while not Path(order["until"]).exists():
                time.sleep(0.02)
        time.sleep(order.get("sleep", 0))
        if "raise" in order:
            raise ValueError(order["raise"])
        if "runtime_error" in order and len(Path(order["note"]).read_text().split()) <= order.get(
            "times", 99
        ):
            raise RuntimeError(order["runtime_error"])
        if "outage" in order and len(Path(order["note"]).read_text().split()) <= order["outage"]:
            raise ConnectionError("the other end is away")
        if "needs" in order:
            return Path(order["needs"]).read_text()
        if "exit" in order:
            sys.exit(order["exit"])
        if "die" in order:
            os.kill(os.getpid(), signal.SIGKILL)
        if "pool" in order:
            with multiprocessing.Pool(1) as pool:
                return pool.map(abs, order["pool"])
        if "not_json" in order:
            return {1, 2}
        if "unique" in order:
            return [order["unique"], os.urandom(8).hex()]
        if "about" in order:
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
    return Obedient(device, options)


def broken(device="cpu"):
    raise OSError("the weights are on a disk that is not mounted")


def mlx_weights(device):
    import mlx.core as mx

    mx.eval(weights := mx.ones(2**25))
    return lambda _: (2 * weights).sum().item()


def mlx_gauge(device):
    import mlx.core as mx

    return lambda _: [mx.get_active_memory(), mx.get_cache_memory()]
