"""A batch's loop: send jobs, pause, and collect those that have ended, until no row is left."""

import time

from speechfleet.client.batch.collecting import Collector
from speechfleet.client.batch.flight import BatchContext, Flight
from speechfleet.client.batch.sending import Sender
from speechfleet.client.batch.window import Window
from speechfleet.client.transports.base import OUTAGE_SECONDS
from speechfleet.contract.errors import FleetUnreachable

_SHORTEST_ROUND_SECONDS, _LONGEST_ROUND_SECONDS = 0.005, 0.1
_ROUND_SECONDS_PER_JOB = 0.0005
_OUTAGE_PAUSE_SECONDS = 0.5


def run_jobs(context: BatchContext, window: Window) -> None:
    """Each step may be repeated, so a run that is killed or loses Redis goes on from wherever it was."""
    flight, transport = Flight(context, window), context.transport
    sender, collector = Sender(context, flight), Collector(context, flight)
    polled_at = last_end = time.monotonic()
    lost_since = None
    while True:
        try:
            if not sender.fill():
                if not (flight.sent or flight.unsent):
                    return
                now = time.monotonic()
                time.sleep(max(0, polled_at + _round_seconds(len(flight.sent), now - last_end) - now))
            polled_at = time.monotonic()
            if collector.collect(sender.activity):
                last_end = time.monotonic()
                sender.note_ends()
            lost_since = None
        except FleetUnreachable as error:
            lost_since = lost_since or time.monotonic()
            is_hopeless = error.code == "storage_failed" or transport.is_gone()
            if is_hopeless or time.monotonic() > lost_since + OUTAGE_SECONDS:
                raise
            context.progress.tell(f"waiting for {transport.peer} to come back")
            time.sleep(_OUTAGE_PAUSE_SECONDS)


def _round_seconds(in_flight: int, quiet_seconds: float) -> float:
    """A few quick jobs are polled often. Many or slow ones are not, which would take a core from a worker."""
    wanted = max(_SHORTEST_ROUND_SECONDS, in_flight * _ROUND_SECONDS_PER_JOB, quiet_seconds / 4)
    return min(wanted, _LONGEST_ROUND_SECONDS)
