"""The main program of a job process: one runner, connected to the device process. It exits when that process does."""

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
from speechfleet.worker.jobs.channel import ProcessChannel, SharedMemory
from speechfleet.worker.jobs.messages import ProcessorReady, Setup, UnitLoaded
from speechfleet.worker.jobs.runner import JobRunner

logger = logging.getLogger(__name__)

#: A job process has about one core. A second thread keeps the core busy while the first waits for storage.
_THREADS = 2


def main(socket: str, memory: str) -> None:
    """Serve the device process's messages. `socket` and `memory` are the numbers of inherited file descriptors."""
    # A signal to the process group starts a warm shutdown, and the worker needs this process to finish its parts.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    channel = ProcessChannel(Connection(int(socket)), SharedMemory(int(memory)), writes_memory=True)
    messages = itertools.chain.from_iterable(channel.packets())
    runner = _start_runner(next(messages), channel)
    channel.is_quiet = runner.gate.has_room
    for message in messages:
        if isinstance(message, UnitLoaded):
            threading.Thread(target=_build_processor, args=(runner, message, channel), daemon=True).start()
        else:
            runner.handle(message)


def _start_runner(setup: Setup, channel: ProcessChannel) -> JobRunner:
    start_logging(setup.settings, "worker")
    logging.getLogger("speechfleet").setLevel(setup.log_level)
    hide_chord_errors()
    return JobRunner(FleetApp(lambda: setup.settings), setup.worker, setup.device_pid, _THREADS, channel.send)


def _build_processor(runner: JobRunner, message: UnitLoaded, channel: ProcessChannel) -> None:
    try:
        runner.handle(message)
    except Exception:
        logger.exception("A job process can't build the processor for %s, and exits", message.unit)
        os._exit(1)
    gc.freeze()
    channel.send(ProcessorReady(message.unit))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except BaseException:
        logger.exception("A job process failed")
    # A normal exit would wait for the threads of unfinished parts.
    os._exit(0)
