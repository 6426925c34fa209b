"""What the parts of a long job share: its plan, the boundaries (seams) between them, and their decoded values."""

import json
from collections.abc import Iterator
from typing import Any

from speechfleet.store import keys
from speechfleet.store.jobs.leases import Costs, Lease, Refusal
from speechfleet.store.redis.client import Redis, run_script

_PARTS_PER_READ = 64


class Parts:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def plan(self, lease: Lease, seconds: float, expected: int) -> None:
        """Record the recording's length and the expected number of parts, so that other workers can join the job."""
        run_script(self._redis, "plan_parts", [], lease.model_dump_json(), seconds, expected)

    def agree_seam(self, job_id: str, part: int, sample: int | None) -> int | None:
        """Propose a part's first sample, or None if the recording ends before it. Returns what was agreed."""
        seam = int(run_script(self._redis, "agree_seam", [], job_id, part, -1 if sample is None else sample))
        return None if seam < 0 else seam

    def finish(self, lease: Lease, place: str, pieces: int, costs: Costs) -> int | Refusal:
        """Close a part. Returns the number of parts if that completes the job, and otherwise zero."""
        args = (lease.model_dump_json(), place, pieces, *costs.args)
        reply: int | Refusal = run_script(self._redis, "finish_part", [], *args)
        return reply

    def values(self, job_id: str, count: int) -> Iterator[list[Any] | None]:
        """Each part's values, in order. None for a part that Redis has lost."""
        for first in range(0, count, _PARTS_PER_READ):
            numbers = list(range(first, min(count, first + _PARTS_PER_READ)))
            for text in self._redis.hmget(keys.parts(job_id), numbers):
                yield text and json.loads(f"[{text}]")

    def earlier(self, job_id: str) -> str | None:
        """What a transcription's unit before this one has passed on: the speakers, or the encrypted transcript."""
        text: str | None = self._redis.hget(keys.parts(job_id), "earlier")
        return text

    def results(self, job_id: str, count: int) -> list[dict[str, Any]] | None:
        """The first `count` results of a job with steps, starting with its own task's. None if any is gone."""
        if not count:
            return []
        texts = self._redis.hmget(keys.parts(job_id), [f"result:{each}" for each in range(count)])
        return None if None in texts else list(map(json.loads, texts))
