from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from harness.simulated_fleet import Arbitrated, Job
from speechfleet.scheduler.policy.queue_arbiter import (
    HIGH,
    LOW,
    NORMAL,
    RANKS,
    Snapshot,
    after_taking,
    preempting_job,
    rank_queues,
    riders_from,
)
from speechfleet.store.fleet.demand import Demand
from speechfleet.store.fleet.presence import ArbiterState, LastLoad

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def jobs(count=1, rank=NORMAL, waited=0, served_ago=9999, **fields):
    def triple(value):
        return tuple(value * (each == rank) for each in RANKS)

    return Demand(triple(count), triple(waited), (served_ago,) * 3, **fields)


def view(warm="a", arbiter_state=None, now=1000, running=None, **demand):
    return Snapshot("abc", warm, demand, arbiter_state or ArbiterState(), now, 30, running)


def choice(snapshot):
    return next(((pick.unit, pick.reason) for pick in rank_queues(snapshot) if pick.waiting), None)


@pytest.mark.parametrize(
    ("rival", "expected"),
    [
        (jobs(waited=29), ("a", "warm")),
        (jobs(waited=30), ("b", "overdue")),
        (jobs(waited=99, served_ago=5), ("a", "warm")),
        (jobs(rank=HIGH), ("b", "high priority")),
        (jobs(rank=HIGH, warm_workers=1, idle_warm_workers=1), ("a", "warm")),
        (jobs(waited=30, warm_workers=1), ("b", "overdue")),
    ],
)
def test_warm_backlog_gives_way_only_for_a_reason(rival, expected):
    assert choice(view(a=jobs(50), b=rival)) == expected


@pytest.mark.parametrize(("running_for", "unit"), [(0.1, "a"), (0.6, "b")])
def test_run_gets_its_slice_however_long_another_warm_unit_has_waited(running_for, unit):
    snapshot = view("ab", running="a", a=jobs(50), b=jobs(50, waited=3))
    assert choice(replace(snapshot, running_for=running_for)) == (unit, "warm")


def test_low_work_for_a_cold_unit_waits_ten_times_as_long():
    spent = ArbiterState(spent=(0, 2, 0))
    assert choice(view(arbiter_state=spent, a=jobs(50), b=jobs(rank=LOW, waited=299))) == ("a", "warm")
    assert choice(view(arbiter_state=spent, a=jobs(50), b=jobs(rank=LOW, waited=300))) == ("b", "overdue")
    assert choice(view(b=jobs(rank=LOW))) == ("b", "nothing warm to do")


def test_stream_of_urgent_cold_jobs_leaves_an_overdue_one_its_share():
    arbiter_state, taken = ArbiterState(), []
    for _ in range(8):
        ranked = rank_queues(view(arbiter_state=arbiter_state, b=jobs(rank=HIGH), c=jobs(waited=30)))
        pick = next(pick for pick in ranked if pick.waiting)
        arbiter_state = after_taking(arbiter_state, pick.rank, ranked)
        taken.append(pick.unit)
    assert "".join(taken) == "bbbbbbbc"


def test_zero_max_wait_never_calls_a_unit_overdue():
    assert choice(replace(view(a=jobs(), b=jobs(waited=9999)), max_wait=0)) == ("a", "warm")


@pytest.mark.parametrize(
    ("now", "rival", "unit"),
    [
        (1099, jobs(99, waited=500), "a"),
        (1101, jobs(99, waited=500), "b"),
        (1041, jobs(1, waited=500), "b"),
        (1099, jobs(99, HIGH, waited=500), "a"),
        (1021, jobs(1, HIGH, waited=500), "b"),
        (1039, jobs(99, waited=35), "a"),
        (1041, jobs(99, waited=35), "b"),
        (1021, jobs(99, HIGH, waited=1), "b"),
    ],
)
def test_load_earns_a_grace_period(now, rival, unit):
    arbiter_state = ArbiterState(turn=LastLoad("a", NORMAL, began=1000, loaded=1020))
    assert choice(view(arbiter_state=arbiter_state, now=now, a=jobs(50), b=rival))[0] == unit


@pytest.mark.parametrize(
    ("rival", "takes"),
    [
        (jobs(5, warm_workers=1, load=10, pace=1), False),
        (jobs(11, warm_workers=1, load=10, pace=1), True),
        (jobs(11, warm_workers=2, load=10, pace=1), False),
        (jobs(1, warm_workers=1, idle_warm_workers=1, load=10, pace=99), False),
        (jobs(1, waited=10, warm_workers=1, idle_warm_workers=1, load=10), True),
        (jobs(1, waited=30, warm_workers=1, load=999), True),
        (jobs(1, emptiest_idle=0), False),
        (jobs(1, emptiest_idle=1), True),
        (jobs(1, waited=2, emptiest_idle=0), True),
    ],
)
def test_idle_worker_loads_only_if_no_peer_will_be_sooner(rival, takes):
    assert (choice(view(b=rival)) is not None) == takes


def test_grace_period_that_urgent_jobs_earned_does_not_pass_to_bulk_work():
    arbiter_state = ArbiterState(turn=LastLoad("a", HIGH, began=980, loaded=1000))
    assert choice(view(arbiter_state=arbiter_state, a=jobs(99, LOW), b=jobs(99, HIGH, waited=25)))[0] == "b"


def test_first_load_that_is_slow_is_not_doubled_for_one_job():
    fleet = Arbitrated(2, 1, {"a": 5}, 30)
    fleet.run([Job("a", NORMAL, 0, 0.01), Job("a", NORMAL, 0.1, 0.01)], until=99)
    assert fleet.counts["loads"] == 1


def test_busy_worker_moves_to_a_far_deeper_backlog_unless_it_is_the_last_holder():
    deep = jobs(500, waited=99, served_ago=0, warm_workers=1)
    assert choice(view(a=jobs(5, warm_workers=9), b=deep)) == ("b", "backlog")
    assert choice(view(a=jobs(5, warm_workers=1), b=deep)) == ("a", "warm")


def test_worker_that_may_not_load_reads_only_warm_queues():
    assert {pick.unit for pick in rank_queues(replace(view(), may_load=False))} == {"a"}
    assert {
        pick.unit for pick in rank_queues(view(arbiter_state=ArbiterState(barred={"b": 1001, "c": 999})))
    } == {"a", "c"}


@pytest.mark.parametrize(
    ("waiting", "shares"), [((9, 9, 9), [70, 20, 10]), ((0, 9, 9), [0, 67, 33]), ((9, 0, 9), [88, 0, 12])]
)
def test_priorities_get_their_shares(waiting, shares):
    arbiter_state, taken = ArbiterState(), Counter()
    for _ in range(100):
        ranked = rank_queues(view(arbiter_state=arbiter_state, a=Demand(waiting)))
        rank = next(pick.rank for pick in ranked if pick.waiting)
        arbiter_state = after_taking(arbiter_state, rank, ranked)
        taken[rank] += 1
    assert [taken[rank] for rank in RANKS] == shares


def test_round_ends_when_the_rivals_are_gone():
    assert after_taking(ArbiterState(spent=(7, 1, 0)), NORMAL, rank_queues(view(a=jobs()))).spent == (0, 0, 0)


@pytest.mark.parametrize(
    ("rival", "in_hand", "rides", "is_preempted"),
    [
        (jobs(waited=5), [NORMAL], [HIGH, NORMAL, LOW], False),
        (jobs(waited=5), [HIGH], [HIGH], False),
        (jobs(waited=30), [NORMAL], [HIGH], True),
        (jobs(rank=HIGH), [LOW], [HIGH], True),
        (jobs(rank=HIGH), [HIGH], [HIGH], False),
    ],
)
def test_run_takes_riders_until_another_unit_is_due(rival, in_hand, rides, is_preempted):
    snapshot = view(running="a", a=jobs(9), b=rival)
    ranked = rank_queues(snapshot)
    assert [pick.rank for pick in riders_from(ranked, snapshot, in_hand)] == rides
    assert (preempting_job(ranked, snapshot, in_hand) is not None) == is_preempted


@pytest.mark.parametrize(("waited", "is_preempted"), [(29, False), (30, True)])
def test_long_job_also_makes_way_for_a_warm_unit_that_is_overdue(waited, is_preempted):
    snapshot = view(warm="ab", running="a", b=jobs(waited=waited))
    assert (preempting_job(rank_queues(snapshot), snapshot, [NORMAL]) is not None) == is_preempted


JOBS = st.lists(
    st.builds(Job, st.sampled_from("abcd"), st.sampled_from(RANKS), st.floats(0, 30), st.floats(0, 5)),
    min_size=1,
    max_size=40,
)
LOADS = st.fixed_dictionaries(dict.fromkeys("abcd", st.floats(0.01, 5)))


@SEEDED
@given(JOBS, LOADS, st.integers(1, 4), st.integers(1, 3), st.sampled_from([0.1, 3, 30]), st.floats(0, 30))
def test_every_job_starts_although_all_peers_get_stuck(sent, loads, workers, slots, max_wait, stuck_at):
    fleet = Arbitrated(workers, slots, loads, max_wait)
    for worker in fleet.workers[1:]:
        fleet.at(stuck_at, lambda worker=worker: setattr(worker, "stuck", True))
    fleet.run(sent, until=1000)
    assert None not in [job.started for job in sent]


@SEEDED
@given(
    st.sets(st.tuples(st.sampled_from("abc"), st.sampled_from(RANKS)), min_size=1),
    st.tuples(st.sampled_from("abcd"), st.sampled_from(RANKS)),
    LOADS,
    st.integers(1, 3),
)
@example({("a", HIGH), ("b", HIGH)}, ("a", NORMAL), dict.fromkeys("abcd", 1), 1)
@example({("c", NORMAL), ("b", LOW)}, ("c", LOW), dict.fromkeys("abcd", 1), 3)
@example({("b", HIGH), ("a", NORMAL), ("a", LOW)}, ("d", LOW), {"a": 3, "b": 0.01, "c": 1, "d": 1}, 1)
def test_no_job_starves_behind_endless_backlogs(floods, queue, loads, slots):
    lone = Job(*queue, sent=-2 if queue in floods else 10, seconds=1)
    endless = [Job(unit, rank, 0, 1) for unit, rank in sorted(floods) for _ in range(600)]
    Arbitrated(1, slots, loads, 3).run([lone, *endless], until=500)
    assert lone.started is not None


@SEEDED
@given(st.floats(0.01, 2), st.floats(0.05, 2), st.floats(5, 30), st.floats(0.01, 40))
def test_cold_job_starts_within_max_wait_a_job_and_its_load(load, seconds, max_wait, sent):
    cold = Job("b", NORMAL, sent, 1)
    endless = [Job("a", NORMAL, 0, seconds) for _ in range(2000)]
    Arbitrated(1, 1, {"a": load, "b": load}, max_wait).run([cold, *endless], until=99)
    assert max_wait + load <= cold.started - sent + 1e-6 <= max_wait + seconds + load + 1e-5


@SEEDED
@given(st.floats(0.5, 5), st.sampled_from([0.01, 1, 30]), st.integers(2, 4))
def test_deep_backlogs_spend_at_most_a_fifth_of_the_time_on_loads(load, max_wait, units):
    loads = dict.fromkeys("abcd"[:units], load)
    fleet = Arbitrated(1, 1, loads, max_wait)
    fleet.run([Job(unit, NORMAL, -2, 0.5) for _ in range(100) for unit in loads], until=9999)
    # A backlog's last few jobs don't count as deep, so each unit may be loaded sooner for them.
    assert (fleet.counts["loads"] - 2 * units) * load <= fleet.now / 5
