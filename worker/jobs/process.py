"""A job process: a runner at the other end of a channel. It ends when the device process does."""

import gc
import itertools
import logging
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection

from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.logs import hide_chord_errors, start_logging
from speechfleet.worker.jobs import open_recording  # noqa: F401  (so that its first job doesn't wait for the import)
from speechfleet.worker.jobs.channel import Channel, SharedMemory
from speechfleet.worker.jobs.messages import Loaded, Ready, Setup
from speechfleet.worker.jobs.runner import JobRunner

logger = logging.getLogger(__name__)

#: It has about one core. A second thread keeps that busy while the first waits for storage.
_THREADS = 2


def main(socket: str, memory: str) -> None:
    """The arguments are file descriptors."""
    # A signal to the whole group asks the worker to finish its parts, for which it needs this process.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    channel = Channel(Connection(int(socket)), SharedMemory(int(memory)), writes_memory=True)
    messages = itertools.chain.from_iterable(channel.packets())
    runner = _start_runner(next(messages), channel)
    channel.is_quiet = runner.gate.has_room
    for message in messages:
        if isinstance(message, Loaded):
            threading.Thread(target=_build_processor, args=(runner, message, channel), daemon=True).start()
        else:
            runner.send(message)


def _start_runner(setup: Setup, channel: Channel) -> JobRunner:
    start_logging(setup.settings, "worker")
    logging.getLogger("speechfleet").setLevel(setup.log_level)
    hide_chord_errors()
    return JobRunner(FleetApp(lambda: setup.settings), setup.worker, setup.child_pid, _THREADS, channel.send)


def _build_processor(runner: JobRunner, message: Loaded, channel: Channel) -> None:
    try:
        runner.send(message)
    except Exception:
        logger.exception("A job process can't prepare jobs for %s, and ends", message.unit)
        os._exit(1)
    gc.freeze()
    channel.send(Ready(message.unit))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except BaseException:
        logger.exception("A job process failed")
    # Its parts' threads would keep it alive.
    os._exit(0)
