"""The runner: it claims parts when the device process asks, and runs each on a thread of its own.

Every job process has a runner, and so does the device process, for when there are no job processes.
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
from speechfleet.store.redis.client import RETRY_FOR_EVER, connect, redis_url
from speechfleet.worker.jobs import messages
from speechfleet.worker.jobs.errors import log_fields
from speechfleet.worker.jobs.life import RunnerServices, run_part
from speechfleet.worker.jobs.messages import ClaimParts, SendToDevice, Submitted, ToDevice, ToRunner
from speechfleet.worker.jobs.open_jobs import OpenJobs
from speechfleet.worker.jobs.outcomes import Outcomes
from speechfleet.worker.jobs.part import Part, PartContext, part_info
from speechfleet.worker.jobs.processors import Processors
from speechfleet.worker.jobs.stage_gate import StageGate

logger = logging.getLogger(__name__)

#: In effect no limit: the pool starts a thread only when none is idle, and the feeder already bounds the parts.
_MAX_THREADS = 4096


class JobRunner:
    def __init__(
        self, app: FleetApp, worker: Identity, device_pid: int, threads: int, send_to_device: SendToDevice
    ) -> None:
        """`threads` is how many parts may be in one stage at once."""
        self._worker_id, self._device_pid, self._send_to_device = worker.id, device_pid, send_to_device
        # The Redis client retries for ever, so that an outage loses no finished work.
        redis = connect(redis_url(app.settings), RETRY_FOR_EVER)
        # Leases have a connection of their own, which saves a checkout from the pool for every job.
        self._leases = Leases(redis.client(), worker.name)
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "part")
        self._outcomes = Outcomes(app, worker.hostname, redis, self._leases, self._threads, send_to_device)
        self._open_jobs = OpenJobs(app.settings, redis)
        self._processors = Processors()
        self._services = RunnerServices(
            app.settings, redis, self._leases, self._open_jobs, self._processors, self._outcomes
        )
        self.gate = StageGate(threads, app.settings.arbiter)
        self._context = PartContext(send_to_device, self.gate, self._threads, self._leases, Records(redis))
        self._parts: dict[str, Part] = {}

    def handle(self, *received: ToRunner) -> None:
        """Act on the device process's messages. Only `UnitLoaded` blocks, while its processor is built."""
        for message in received:
            match message:
                case messages.Answered(token) if part := self._parts.get(token):
                    part.receive(message)
                case ClaimParts():
                    self._threads.submit(self._claim_and_start, message)
                case messages.StartPart(unit, claim):
                    part = self._new_part(claim, unit, self._context)
                    part.starts_run = True
                    self._threads.submit(self._run, part)
                case messages.Preempt(token) if part := self._parts.get(token):
                    part.preempt()
                case messages.Stop(token, error) if part := self._parts.get(token):
                    part.stop(error)
                case messages.UnitLoaded():
                    self._processors.add(message)
                case messages.UnitUnloaded(unit):
                    self._processors.remove(unit)
                case messages.FlushOutcomes():
                    self._threads.submit(self._outcomes.flush)
                case messages.CloseIdleJobs():
                    self._threads.submit(self._open_jobs.close_idle)

    def claim(self, request: ClaimParts) -> list[Claim]:
        # Commit the finished jobs first, since the next job may crash this process.
        self._outcomes.commits.flush()
        if request.job_id:
            blank = Lease.new(
                self._worker_id, self._device_pid, request.time_limit, request.job_id, NEXT_PART
            )
            return self._leases.claim_next(blank, request.max_parts, helpers_wanted=request.helpers_wanted)
        blank = Lease.new(self._worker_id, self._device_pid, request.time_limit)
        return self._leases.take_riders(blank, request.max_parts, request.unit, request.queues)

    def run_inline(self, unit: str, claim: Claim, answer: Callable[[Submitted], Sequence[ToRunner]]) -> None:
        """Run a rider on the calling thread. Its pieces go straight to `answer`, and not to the batcher."""

        def answer_at_once(*sent: ToDevice) -> None:
            part.enter_stage(None)
            for message in sent:
                if isinstance(message, Submitted):
                    self.handle(*answer(message))

        self._outcomes.note_rider(claim)
        part = self._new_part(claim, unit, replace(self._context, send_to_device=answer_at_once))
        self._run(part)

    def _claim_and_start(self, request: ClaimParts) -> None:
        try:
            claims = self.claim(request)
        except Exception as error:
            logger.error("Claiming jobs failed: %s", type(error).__name__)
            claims = []
        parts = [self._new_part(claim, request.unit, self._context) for claim in claims]
        self._send_to_device(messages.PartsClaimed(list(map(part_info, claims))))
        for claim in claims:
            if claim.lease.part == 0:
                self._outcomes.note_rider(claim)
        for part in parts:
            self._threads.submit(self._run, part)

    def _new_part(self, claim: Claim, unit: str, context: PartContext) -> Part:
        part = Part(claim, unit, context)
        self._parts[part.token] = part
        return part

    def _run(self, part: Part) -> None:
        claim, put_back = part.claim, None
        try:
            try:
                put_back = run_part(part, self._services)
            finally:
                part.close()
        except Exception as error:
            name = type(error).__name__
            logger.error("Job %s was interrupted by %s", claim.lease.job_id, name, extra=log_fields(claim))
            with suppress(RedisError):
                self._leases.give_up(claim.lease)  # Recovery requeues a part whose lease has expired.
        finally:
            del self._parts[part.token]
            self._send_to_device(messages.Ended(part.token, put_back, part.is_publishing))
