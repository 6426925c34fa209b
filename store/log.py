"""Reading a job's log. Parts write to it as they go, and a reader gets their segments or sentences in order."""

import json
from collections import defaultdict
from typing import Any

from speechfleet.store import keys
from speechfleet.store.connection import Redis

_PAGE = 100


class LogReader:
    def __init__(self, job_id: str) -> None:
        self._key = keys.log(job_id)
        self._place = "0"
        #: The part that is being given out, and those after it that have something to give.
        self._part = 0
        self._early: defaultdict[int, list[str]] = defaultdict(list)
        self._finished: set[int] = set()

    def skip(self, redis: Redis, wait: float) -> None:
        """Return when there is news, such as the job's end, or after `wait` seconds."""
        self._entries(redis, wait)

    def read(self, redis: Redis, wait: float) -> list[Any] | None:
        """The next entries as JSON, which may be none. None if the log has nothing new."""
        entries = self._entries(redis, wait)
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

    def _entries(self, redis: Redis, wait: float) -> list[dict[str, str]]:
        block = max(1, round(wait * 1000)) if wait > 0 else None
        found = [each for _, page in redis.xread({self._key: self._place}, _PAGE, block) for each in page]
        if found:
            self._place = found[-1][0]
        return [entry for _, entry in found]
