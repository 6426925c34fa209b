"""A kind whose every step a payload can steer, and a worker that runs it: python -m rig.shouter NAME

Each character is a piece, which the model makes upper case. A digit weighs that much, and `_` needs no model.

| Mark | What it does |
|---|---|
| `!`, `?`, `x` | Breaks preparing, its batch, or completing |
| `#` | Runs the device out of memory |
| `/` | Is awaited |
| `<`, `=`, `>` | Preparing, its batch, or completing waits until the file `go` exists |
| `*` | Kills its process as it is completed |
| `$` | Becomes its process's id |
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


def wait_for_go(step):
    note("waiting", step)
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
    def __init__(self, batch_size=4, fits=99, pads=False, pause=0, log=None):
        super().__init__(ShouterProcessor)
        self.batch_size, self.fits, self.pads, self.pause, self.log = batch_size, fits, pads, pause, log
        self.batches = []

    def run(self, inputs):
        self.batches.append("".join(inputs))
        if self.log:
            note(self.log, self.batches[-1])
        if "=" in inputs:
            wait_for_go("batch")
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
        is_ours = getattr(settings, "loader", "") == "rig.shouter:Shouter"
        return shouter.Shouter(log="batches", **settings.options) if is_ours else load(settings, context)

    unit_specs.load_unit = load_unit
    app.start(
        ["worker", "--hostname", sys.argv[1], "--loglevel=INFO", "--without-mingle", "--without-gossip"]
    )
