"""A fleet of many workers on real connections, each of which replays what one real worker sent to Redis.

Two cores can't hold a thousand workers. But Redis sees the same scripts and blocking reads, and the jobs really end.
"""

import asyncio
import codecs
import itertools
import random
import re
import socket
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

_MONITOR_LINE = re.compile(rb"\+([\d.]+) \[\d+ (\S+)\] (.*)")
_MONITOR_ARGUMENT = re.compile(rb'"((?:[^"\\]|\\.)*+)"')
_JOB_ID = re.compile(rb'"id":"([\w-]{36})"')
_TIMED_OUT = b"*-1\r\n"


class Command(NamedTuple):
    #: The seconds since the recording began.
    at: float
    arguments: list[bytes]

    def packed(self) -> bytes:
        strings = (b"$%d\r\n%b\r\n" % (len(each), each) for each in self.arguments)
        return b"*%d\r\n" % len(self.arguments) + b"".join(strings)


@dataclass(frozen=True)
class Trace:
    """What one worker sends."""

    worker_id: str
    #: The commands of an idle worker's threads and timers, which repeat after `period` seconds.
    periodic: list[Command]
    period: float
    #: The poll of demand, and the blocking read that follows it.
    fetch: list[Command]
    #: The commands from the arrival of a job's message to the job's end, and that job's id.
    job: list[Command]
    job_id: str


@contextmanager
def recording(port: int) -> Iterator[list[Command]]:
    """Record the commands that Redis's clients send during the block. The list is filled when the block ends."""
    commands: list[Command] = []
    with socket.create_connection(("127.0.0.1", port)) as monitor, monitor.makefile("rb") as lines:
        monitor.sendall(b"MONITOR\r\n")
        lines.readline()
        start = time.time()
        yield commands
        monitor.sendall(b"QUIT\r\n")
        for line in lines:
            if (found := _MONITOR_LINE.match(line)) and found[2] != b"lua":
                arguments = [codecs.escape_decode(each)[0] for each in _MONITOR_ARGUMENT.findall(found[3])]
                # A replayed worker's threads share one connection, on which their transactions would be nested.
                if arguments[0] not in (b"MULTI", b"EXEC"):
                    commands.append(Command(float(found[1]) - start, arguments))


class ReplayedWorker:
    def __init__(self, port: int, trace: Trace) -> None:
        self._port, self._trace = port, trace
        self._id = uuid.uuid4().hex.encode()

    async def run(self) -> None:
        """Replay until cancelled, from a random point of the trace."""
        replies, self._writer = await asyncio.open_connection("127.0.0.1", self._port)
        try:
            await asyncio.gather(_check_replies(replies), self._repeat(), self._fetch())
        finally:
            self._writer.close()

    def _own(self, command: Command) -> bytes:
        return command.packed().replace(self._trace.worker_id.encode(), self._id)

    async def _repeat(self) -> None:
        trace = self._trace
        packed = [(each.at, self._own(each)) for each in trace.periodic]
        start = time.monotonic() - random.uniform(0, trace.period)
        packed_late = [each for each in packed if start + each[0] > time.monotonic()]
        for number in itertools.count():
            await self._send(packed if number else packed_late, start + number * trace.period)

    async def _fetch(self) -> None:
        trace = self._trace
        poll, blocking_read = map(self._own, trace.fetch)
        job = [(each.at, self._own(each)) for each in trace.job]
        await asyncio.sleep(random.uniform(0, float(trace.fetch[-1].arguments[-1])))
        messages, writer = await asyncio.open_connection("127.0.0.1", self._port)
        try:
            while True:
                self._writer.write(poll)
                writer.write(blocking_read)
                reply = await messages.read(2**16)
                if reply != _TIMED_OUT:
                    (job_id, *_) = _JOB_ID.findall(reply)
                    commands = [(at, data.replace(trace.job_id.encode(), job_id)) for at, data in job]
                    await self._send(commands, time.monotonic())
        finally:
            writer.close()

    async def _send(self, commands: Sequence[tuple[float, bytes]], start: float) -> None:
        for at, data in commands:
            await asyncio.sleep(start + at - time.monotonic())
            self._writer.write(data)


async def _check_replies(replies: asyncio.StreamReader) -> None:
    while data := await replies.read(2**18):
        if error := re.search(rb"(?:\A|\r\n)-(?:ERR|NOSCRIPT|WRONGTYPE).*", data):
            raise RuntimeError(error[0].decode())
