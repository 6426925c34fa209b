"""Reading a job's output log. Parts write to it in any order, and a reader gets their outputs in order."""

import json
from collections import defaultdict
from itertools import chain
from typing import Any

from pydantic import BaseModel

from speechfleet.contract.status import State
from speechfleet.store import keys
from speechfleet.store.redis.client import Redis
from speechfleet.store.redis.waits import Wait

_PAGE_ENTRIES = 100

#: Entries of the log, each with its Redis stream id.
Entries = list[tuple[str, dict[str, str]]]


class LogPage(BaseModel):
    """A page of the log. The state is read first, so an ended job with no entries means that the log is complete."""

    state: State
    entries: Entries


def read_log(redis: Redis, job_id: str, after: str) -> Entries:
    return entries_of(redis.xread({keys.log(job_id): after}, _PAGE_ENTRIES))


def wait_for_log(job_id: str, after: str, seconds: float) -> Wait:
    """A wait for the log's next entries, such as the job's end. Give its reply to `entries_of`."""
    key, milliseconds = keys.log(job_id), max(1, round(seconds * 1000))
    return Wait(seconds, lambda redis: redis.xread({key: after}, _PAGE_ENTRIES, milliseconds))


def entries_of(reply: Any) -> Entries:
    """The entries in XREAD's reply for one stream."""
    return list(reply[0][1]) if reply else []


class LogReader:
    """Puts the segments or sentences of a job's parts in order."""

    def __init__(self) -> None:
        #: The stream id of the last entry taken, from which to read on.
        self.place = "0"
        #: The part whose outputs are due next.
        self._part = 0
        #: The outputs of later parts, which wait for the parts before them.
        self._early: defaultdict[int, list[str]] = defaultdict(list)
        self._finished: set[int] = set()

    def take(self, entries: Entries) -> list[Any]:
        """Take the log's next entries. Returns the outputs that are now in order, which may be none."""
        for stream_id, entry in entries:
            self.place = stream_id
            if "segments" in entry:
                self._early[int(entry["part"])].append(entry["segments"])
            elif "advanced" in entry:
                self._part, self._finished = 0, set()
            elif "finished" in entry:
                self._finished.add(int(entry["part"]))
        ready = self._early.pop(self._part, [])
        while self._part in self._finished:
            self._part += 1
            ready += self._early.pop(self._part, [])
        return list(chain.from_iterable(map(json.loads, ready)))
