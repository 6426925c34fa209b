"""Reading a job's log. Parts write to it as they go, and a reader gets their segments or sentences in order."""

import json
from collections import defaultdict
from typing import Any

from speechfleet.store import keys
from speechfleet.store.redis.client import Redis
from speechfleet.store.redis.waits import Wait

_PAGE = 100


class LogReader:
    def __init__(self, job_id: str) -> None:
        self._key = keys.log(job_id)
        self._place = "0"
        #: The part whose outputs are read now, and the outputs of later parts that came early.
        self._part = 0
        self._early: defaultdict[int, list[str]] = defaultdict(list)
        self._finished: set[int] = set()

    def wait(self, seconds: float) -> Wait:
        """A wait for the log's next entries, such as the job's end. Give its reply to `take` or to `skip`."""
        return Wait(
            seconds, lambda redis: redis.xread({self._key: self._place}, _PAGE, max(1, round(seconds * 1000)))
        )

    def read(self, redis: Redis) -> list[Any] | None:
        return self.take(redis.xread({self._key: self._place}, _PAGE))

    def take(self, reply: Any) -> list[Any] | None:
        """The outputs that now follow in order, which may be none. None if the log had nothing new."""
        entries = self.skip(reply)
        for entry in entries:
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
        return [each for text in ready for each in json.loads(text)] if entries else None

    def skip(self, reply: Any) -> list[dict[str, str]]:
        """Move past the entries of a reply, and return them."""
        found = [each for _, page in reply or () for each in page]
        if found:
            self._place = found[-1][0]
        return [entry for _, entry in found]
