"""What the parts of a long job share: its plan, the boundaries (seams) between them, and their decoded values."""

import json
from collections.abc import Iterator
from typing import Any

from speechfleet.store import keys
from speechfleet.store.jobs.leases import Costs, Lease, Refusal
from speechfleet.store.redis.client import Redis, run_script

_PARTS_A_READ = 64


class Parts:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def plan(self, lease: Lease, seconds: float, expected: int) -> None:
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
        for first in range(0, count, _PARTS_A_READ):
            for text in self._redis.hmget(
                keys.parts(job_id), list(range(count)[first : first + _PARTS_A_READ])
            ):
                yield text and json.loads(f"[{text}]")

    def earlier(self, job_id: str) -> str | None:
        """The result of the first of a job's two units."""
        text: str | None = self._redis.hget(keys.parts(job_id), "earlier")
        return text

    def results(self, job_id: str, count: int) -> list[dict[str, Any]] | None:
        """Those of a job's own task and its first steps. None if any is gone."""
        texts = (
            self._redis.hmget(keys.parts(job_id), [f"result:{each}" for each in range(count)])
            if count
            else []
        )
        return None if None in texts else list(map(json.loads, texts))
