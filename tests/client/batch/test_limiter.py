"""The in-flight limiter against simulated fleets, in rounds of a tenth of a second."""

import itertools
from collections import deque

import pytest

from speechfleet.client.batch.limiter import MIN_IN_FLIGHT, InFlightLimiter
from speechfleet.contract.limits import MAX_IN_FLIGHT


def simulate(limiter, slots, job_rounds, rounds=200, size_of=lambda position: 1):
    """Returns, for each round, the number of jobs in flight after sending, and the number that the fleet runs."""
    positions = itertools.count()
    queued, running = deque(), deque()
    history = []
    for now in range(rounds):
        limiter.resize(now / 10)
        while limiter.has_room:
            position = next(positions)
            limiter.add(position, size_of(position))
            queued.append(position)
        in_flight = len(queued) + len(running)
        while running and running[0][0] <= now:
            _, position = running.popleft()
            limiter.record_end(position, now / 10)
            limiter.remove(position)
        while queued and len(running) < slots:
            position = queued.popleft()
            running.append((now + job_rounds, position))
            limiter.set_running(position, is_running=True)
        history.append((in_flight, len(running)))
    return history


def test_slow_fleet_gets_the_minimum():
    assert {in_flight for in_flight, _ in simulate(InFlightLimiter(None), 4, 50)} == {MIN_IN_FLIGHT}


@pytest.mark.parametrize(
    ("slots", "job_rounds", "max_in_flight"), [(1500, 10, 6000), (300, 100, 600), (100, 1, 2200)]
)
def test_fleet_is_soon_full_and_stays_so(slots, job_rounds, max_in_flight):
    history = simulate(InFlightLimiter(None), slots, job_rounds)
    assert {running for _, running in history[5:]} == {slots}
    assert max(in_flight for in_flight, _ in history) <= max_in_flight


def test_fastest_fleet_gets_no_more_than_the_limit():
    assert (
        max(in_flight for in_flight, _ in simulate(InFlightLimiter(None), 8000, 1, rounds=20))
        == MAX_IN_FLIGHT
    )


def test_fixed_number_holds_for_any_fleet():
    assert {in_flight for in_flight, _ in simulate(InFlightLimiter(7), 1500, 1)} == {7}


def test_long_recordings_after_clips_get_no_backlog_of_the_clips_number():
    limiter = InFlightLimiter(None)
    for position in range(3000):
        limiter.add(position, 200_000)
        limiter.record_end(position, 0)
        limiter.remove(position)
    limiter.resize(0)
    for count in itertools.count(1):
        limiter.add(count, 60_000_000)
        if not limiter.has_room:
            break
    assert count == MIN_IN_FLIGHT
