"""A test kind that makes text upper case, and a worker that runs it: python -m rig.shouter NAME

Each character of the payload is a piece. A digit's weight is its value, and any other's is 1. These characters steer
the kind:

| Character | What it does |
|---|---|
| `_` | Gives an output with no piece for the model |
| `!`, `?`, `x` | Raises in `prepare`, in the model's batch, or in `complete` |
| `#` | Raises an out-of-memory error in its batch |
| `3` | With `overlaps`, raises an out-of-memory error at the start of any batch that it shares |
| `/` | Makes a piece that is marked as awaited |
| `<`, `=`, `>` | Waits in `prepare`, in the batch, or in `complete`, until the file `go` exists |
| `+` | Waits in the batch until the file `sent` exists |
| `*` | Kills the process that completes it |
| `$` | Becomes the pid of the process that completes it |
"""

import os
import signal
import sys
import time
from pathlib import Path

from rig.loaders import note
from speechfleet.contract import CallResult
from speechfleet.worker.models.base import Model, Output, Processor
from speechfleet.worker.models.pieces import Piece


def weigh(letter):
    return int(letter) if letter.isdigit() else 1


def wait_for_go(where):
    note("waiting", where)
    while not Path("go").exists():
        time.sleep(0.01)


class ShouterProcessor(Processor):
    def prepare(self, request, part, done):
        for letter in request.payload[len(done) :]:
            if letter == "!":
                raise KeyError(letter)
            if letter == "<":
                wait_for_go("prepare")
            yield letter, None if letter == "_" else Piece(letter, weigh(letter), letter == "/")

    def complete(self, item, answer):
        if item == "x":
            raise IndexError(item)
        if item == ">":
            wait_for_go("complete")
        if item == "*":
            os.kill(os.getpid(), signal.SIGKILL)
        return Output(str(os.getpid()) if item == "$" else answer or item, 0)

    def finalize(self, request, part, values):
        return CallResult(value="".join(values))


class Shouter(Model):
    def __init__(self, batch_size=4, fits=99, pads=False, pause=0, log=None, overlaps=False):
        super().__init__(ShouterProcessor)
        self.batch_size, self.pads, self.overlaps_batches = batch_size, pads, overlaps
        #: A batch that weighs more raises an out-of-memory error.
        self.fits = fits
        #: The seconds that each batch takes.
        self.pause = pause
        #: A file that gets a line for each batch.
        self.log = log
        self.batches = []

    def start(self, inputs):
        if self.overlaps_batches:
            note(self.log, f"start:{''.join(inputs)}")
            if "3" in inputs and len(inputs) > 1:
                raise MemoryError
        return super().start(inputs)

    def run(self, inputs):
        self.batches.append("".join(inputs))
        if self.log:
            note(self.log, self.batches[-1])
        if "=" in inputs:
            wait_for_go("batch")
        while "+" in inputs and not Path("sent").exists():
            time.sleep(0.01)
        time.sleep(self.pause)
        if "#" in inputs or sum(map(weigh, inputs)) > self.fits:
            raise MemoryError
        if "?" in inputs:
            raise ValueError("bad piece")
        return [letter.upper() for letter in inputs]


if __name__ == "__main__":
    from rig import shouter
    from speechfleet.tasks import app
    from speechfleet.worker.device.loading import unit_specs

    def load_unit(settings, context, load=unit_specs.load_unit):
        if getattr(settings, "loader", "") == "rig.shouter:Shouter":
            return shouter.Shouter(log="batches", **settings.options)
        return load(settings, context)

    unit_specs.load_unit = load_unit
    app.start(
        ["worker", "--hostname", sys.argv[1], "--loglevel=INFO", "--without-mingle", "--without-gossip"]
    )
