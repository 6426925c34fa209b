"""The window against made-up fleets, in rounds of a tenth of a second."""

import itertools
from collections import deque

import pytest

from speechfleet.client.batch.window import MIN_IN_FLIGHT, Window
from speechfleet.contract.limits import MAX_IN_FLIGHT


def simulate(window, slots, job_rounds, rounds=200, size_of=lambda place: 1):
    """For each round: the jobs in flight once the batch has sent, and those that the fleet then runs."""
    places, queued, running, history = itertools.count(), deque(), deque(), []
    for now in range(rounds):
        window.resize(now / 10)
        while window.has_room:
            window.add(place := next(places), size_of(place))
            queued.append(place)
        in_flight = len(queued) + len(running)
        while running and running[0][0] <= now:
            window.note_end(place := running.popleft()[1], now / 10)
            window.remove(place)
        while queued and len(running) < slots:
            running.append((now + job_rounds, place := queued.popleft()))
            window.note_state(place, is_running=True)
        history.append((in_flight, len(running)))
    return history


def test_slow_fleet_gets_the_least():
    assert {in_flight for in_flight, _ in simulate(Window(None), 4, 50)} == {MIN_IN_FLIGHT}


@pytest.mark.parametrize(("slots", "job_rounds", "most"), [(1500, 10, 6000), (300, 100, 600), (100, 1, 2200)])
def test_fleet_is_soon_full_and_stays_so(slots, job_rounds, most):
    history = simulate(Window(None), slots, job_rounds)
    assert {running for _, running in history[5:]} == {slots}
    assert max(in_flight for in_flight, _ in history) <= most


def test_fastest_fleet_gets_no_more_than_the_limit():
    assert max(in_flight for in_flight, _ in simulate(Window(None), 8000, 1, rounds=20)) == MAX_IN_FLIGHT


def test_fixed_number_holds_for_any_fleet():
    assert {in_flight for in_flight, _ in simulate(Window(7), 1500, 1)} == {7}


def test_long_recordings_after_clips_get_no_backlog_of_the_clips_number():
    window = Window(None)
    for place in range(3000):
        window.add(place, 200_000)
        window.note_end(place, 0)
        window.remove(place)
    window.resize(0)
    for count in itertools.count(1):
        window.add(count, 60_000_000)
        if not window.has_room:
            break
    assert count == MIN_IN_FLIGHT
