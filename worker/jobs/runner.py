"""The job runner: it claims parts when the device process asks, and gives each a thread for its life.

Each job process has one, and so has the device process itself.
"""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from redis import RedisError

from speechfleet.scheduler.app import FleetApp
from speechfleet.store.fleet.presence import Identity
from speechfleet.store.jobs.leases import NEXT_PART, Claim, Lease, Leases
from speechfleet.store.jobs.records import Records
from speechfleet.store.redis.client import FOR_EVER, connect, redis_url
from speechfleet.worker.jobs import messages
from speechfleet.worker.jobs.errors import about
from speechfleet.worker.jobs.life import Services, live
from speechfleet.worker.jobs.messages import Submitted, Take, Tell, ToDevice, ToRunner
from speechfleet.worker.jobs.open_jobs import OpenJobs
from speechfleet.worker.jobs.outcomes import Outcomes
from speechfleet.worker.jobs.part import Part, Surroundings, info_of
from speechfleet.worker.jobs.processors import Processors
from speechfleet.worker.jobs.stage_gate import StageGate

logger = logging.getLogger(__name__)

#: A thread is only started when none is idle, and the device process bounds the parts.
_MAX_THREADS = 4096


class JobRunner:
    def __init__(self, app: FleetApp, worker: Identity, child_pid: int, threads: int, tell: Tell) -> None:
        """Up to `threads` of its parts are prepared at once. `tell` sends messages to the device process."""
        self._worker_id, self._child_pid, self._tell = worker.id, child_pid, tell
        # This client retries for ever, so that an outage loses no finished work.
        redis = connect(redis_url(app.settings), FOR_EVER)
        # Leases have a connection of their own, which saves a checkout from the pool for every job.
        self._leases = Leases(redis.client(), worker.name)
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "part")
        self._outcomes = Outcomes(app, worker.hostname, redis, self._leases, self._threads, tell)
        self._jobs, self._processors = OpenJobs(app.settings, redis), Processors()
        self._services = Services(
            app.settings, redis, self._leases, self._jobs, self._processors, self._outcomes
        )
        self.gate = StageGate(threads, app.settings.arbiter)
        self._around = Surroundings(tell, self.gate, self._threads, self._leases, Records(redis))
        self._parts: dict[str, Part] = {}

    def send(self, *received: ToRunner) -> None:
        """Act on the device process's messages. Only building a processor keeps the caller waiting."""
        for message in received:
            match message:
                case messages.Answered(token) if part := self._parts.get(token):
                    part.receive(message)
                case Take():
                    self._threads.submit(self._take, message)
                case messages.Start(unit, claim):
                    (part := self._new_part(claim, unit, self._around)).is_first = True
                    self._threads.submit(self._run, part)
                case messages.Preempt(token) if part := self._parts.get(token):
                    part.preempt()
                case messages.Stop(token, error) if part := self._parts.get(token):
                    part.stop(error)
                case messages.Loaded():
                    self._processors.add(message)
                case messages.Unloaded(unit):
                    self._processors.remove(unit)
                case messages.Flush():
                    self._threads.submit(self._outcomes.flush)
                case messages.Tidy():
                    self._threads.submit(self._jobs.tidy)

    def claim(self, take: Take) -> list[Claim]:
        self._outcomes.commits.flush()  # The next job may be one that kills the process.
        if take.job_id:
            blank = Lease.new(self._worker_id, self._child_pid, take.time_limit, take.job_id, NEXT_PART)
            return self._leases.claim_next(blank, take.most, helpers_wanted=take.helpers_wanted)
        blank = Lease.new(self._worker_id, self._child_pid, take.time_limit)
        return self._leases.take_riders(blank, take.most, take.unit, take.queues)

    def run_here(self, unit: str, claim: Claim, answer: Callable[[Submitted], Sequence[ToRunner]]) -> None:
        """Run a rider on the calling thread, with `answer` in place of the device."""

        def tell(*told: ToDevice) -> None:
            part.enter(None)
            self.send(*(reply for each in told if isinstance(each, Submitted) for reply in answer(each)))

        self._outcomes.note_rider(claim)
        self._run(part := self._new_part(claim, unit, replace(self._around, tell=tell)))

    def _take(self, take: Take) -> None:
        try:
            claims = self.claim(take)
        except Exception as error:
            logger.error("Claiming jobs failed: %s", type(error).__name__)
            claims = []
        parts = [self._new_part(claim, take.unit, self._around) for claim in claims]
        self._tell(messages.Took(list(map(info_of, claims))))
        for claim in claims:
            if claim.lease.part == 0:
                self._outcomes.note_rider(claim)
        for part in parts:
            self._threads.submit(self._run, part)

    def _new_part(self, claim: Claim, unit: str, around: Surroundings) -> Part:
        self._parts[claim.lease.token] = part = Part(claim, unit, around)
        return part

    def _run(self, part: Part) -> None:
        claim, put_back = part.claim, None
        try:
            try:
                put_back = live(part, self._services)
            finally:
                part.close()
        except Exception as error:
            code = type(error).__name__
            logger.error("Job %s was interrupted by %s", claim.lease.job_id, code, extra=about(claim))
            with suppress(RedisError):
                self._leases.give_up(claim.lease)  # Recovery then sends the part again.
        finally:
            del self._parts[part.token]
            self._tell(messages.Ended(part.token, put_back, part.is_publishing))
