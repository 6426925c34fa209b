"""A batch's main loop: send jobs, sleep, and collect the jobs that have ended, until no row is left."""

import time

from speechfleet.client.batch.collecting import Collector
from speechfleet.client.batch.in_flight import BatchContext, InFlightRows
from speechfleet.client.batch.limiter import InFlightLimiter
from speechfleet.client.batch.sending import Sender
from speechfleet.client.transports.base import MAX_OUTAGE_SECONDS
from speechfleet.contract.errors import FleetUnreachable

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.005, 0.1
_POLL_SECONDS_PER_JOB = 0.0005
_OUTAGE_RETRY_SECONDS = 0.5


def run_jobs(context: BatchContext, limiter: InFlightLimiter) -> None:
    """Sending and collecting are idempotent, so a run that is killed or loses Redis resumes where it was."""
    transport = context.transport
    in_flight = InFlightRows(context, limiter)
    sender = Sender(context, in_flight)
    collector = Collector(context, in_flight)
    polled_at = last_end_at = time.monotonic()
    outage_began = None
    while True:
        try:
            has_more_to_send = sender.fill()
            if not has_more_to_send:
                if not (in_flight.sent or in_flight.unsent):
                    return
                now = time.monotonic()
                interval = _poll_interval(len(in_flight.sent), now - last_end_at)
                time.sleep(max(0, polled_at + interval - now))
            polled_at = time.monotonic()
            if collector.collect(sender.activity):
                last_end_at = time.monotonic()
                sender.on_jobs_ended()
            outage_began = None
        except FleetUnreachable as error:
            outage_began = outage_began or time.monotonic()
            is_permanent = error.code == "storage_failed" or transport.is_gone()
            if is_permanent or time.monotonic() > outage_began + MAX_OUTAGE_SECONDS:
                raise
            context.progress.notify(f"waiting for {transport.peer} to come back")
            time.sleep(_OUTAGE_RETRY_SECONDS)


def _poll_interval(job_count: int, seconds_since_last_end: float) -> float:
    """Poll a few quick jobs often. Back off for many or slow jobs, or polling would take a core from a worker."""
    wanted = max(_MIN_POLL_SECONDS, job_count * _POLL_SECONDS_PER_JOB, seconds_since_last_end / 4)
    return min(wanted, _MAX_POLL_SECONDS)
