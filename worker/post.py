"""What a worker's child works with, in every run."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from speechfleet.contract.settings import Settings
from speechfleet.store.connection import Redis
from speechfleet.store.leases import Lease, Leases
from speechfleet.store.presence import Identity
from speechfleet.worker.intake import Intake
from speechfleet.worker.opening import Opener
from speechfleet.worker.outcomes import Outcomes


@dataclass(frozen=True)
class Post:
    settings: Settings
    worker: Identity
    redis: Redis
    leases: Leases
    intake: Intake
    outcomes: Outcomes
    opener: Opener
    sweep: Callable[[], None]

    def new_lease(self, job_id: str = "", part: int = 0, time_limit: float | None = None) -> Lease:
        return Lease(
            job_id=job_id,
            part=part,
            token=os.urandom(16).hex(),
            worker_id=self.worker.id,
            pid=os.getpid(),
            deadline=time_limit and time.monotonic() + time_limit,
            time_limit=time_limit,
        )
