"""Reading a job's log. Parts write to it as they go, and a reader gets their segments or sentences in order."""

import json
from collections import defaultdict
from typing import Any

from pydantic import BaseModel

from speechfleet.contract.status import State
from speechfleet.store import keys
from speechfleet.store.redis.client import Redis
from speechfleet.store.redis.waits import Wait

_PAGE = 100

#: Each with its place in the log.
Entries = list[tuple[str, dict[str, str]]]


class LogPage(BaseModel):
    """The state is read first. So if the job has ended and there are no entries, the log is complete."""

    state: State
    entries: Entries


def read_log(redis: Redis, job_id: str, after: str) -> Entries:
    return entries_of(redis.xread({keys.log(job_id): after}, _PAGE))


def wait_for_log(job_id: str, after: str, seconds: float) -> Wait:
    """A wait for the log's next entries, such as the job's end. Give its reply to `entries_of`."""
    key, milliseconds = keys.log(job_id), max(1, round(seconds * 1000))
    return Wait(seconds, lambda redis: redis.xread({key: after}, _PAGE, milliseconds))


def entries_of(reply: Any) -> Entries:
    return [each for _, page in reply or () for each in page]


class LogReader:
    def __init__(self) -> None:
        #: Of the last entry that it has taken.
        self.place = "0"
        #: The part whose outputs are read now, and the outputs of later parts that came early.
        self._part = 0
        self._early: defaultdict[int, list[str]] = defaultdict(list)
        self._finished: set[int] = set()

    def take(self, entries: Entries) -> list[Any]:
        """The outputs that now follow in order, which may be none."""
        for place, entry in entries:
            self.place = place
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
        return [each for text in ready for each in json.loads(text)]
