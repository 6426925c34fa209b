import pytest

from speechfleet.contract import Segment
from speechfleet.store import keys
from speechfleet.store.leases import Lease, Leases
from speechfleet.store.orders import Order
from speechfleet.store.records import LOG_START, Records


def lease(token):
    return Lease(job_id="job", part=0, token=token, worker_id=token, pid=1)


def pieces(*texts):
    return [[Segment(start=0, end=1, text=text)] for text in texts]


@pytest.fixture
def records(site):
    records = Records(site.redis)
    records.adopt("job", Order(task="speechfleet.call", unit="echo", priority="normal"), "echo")
    return records


@pytest.fixture
def leases(site, records):
    return Leases(site.redis)


def run_out(site):
    site.redis.zadd(keys.LEASES, {"job/0": 1})


def test_part_has_one_holder_and_a_repeated_claim_is_one_try(leases):
    assert leases.claim(lease("a")).record.info.state == "running"
    assert leases.claim(lease("b")) is None
    assert leases.claim(lease("a")).record.info.tries == 1


def test_holder_that_was_replaced_can_write_nothing(site, records, leases):
    leases.claim(lease("old"))
    run_out(site)
    leases.claim(lease("new"))
    assert not leases.renew(lease("old"))
    assert not leases.report(lease("old"), 0.5, 0, pieces("stale"))
    assert leases.commit(lease("old"), {"value": "stale"}) == ("lost", None)
    leases.release([(lease("old"), None)], 60)
    assert leases.commit(lease("new"), {"value": "fresh"}) == ("committed", None)
    assert records.get("job").info.result["value"] == "fresh"
    assert site.redis.ttl(keys.record("job")) == -1


def test_first_outcome_stands(records, leases):
    leases.claim(lease("a"))
    assert records.cancel("job")
    assert leases.commit(lease("a"), {"value": 1}) == ("had ended", None)
    assert not records.cancel("job")
    assert records.get("job").info.result is None


def test_outcome_is_offered_for_publishing_until_it_is_released(site, leases):
    leases.claim(lease("a"))
    leases.commit(lease("a"), {"value": 1})
    run_out(site)
    assert leases.reap() == 1
    assert leases.reap() == 0
    assert leases.claim(lease("b")).record.info.state == "succeeded"
    leases.release([(lease("b"), None)], 60)
    assert leases.claim(lease("c")) is None
    assert [0 < site.redis.ttl(key("job")) <= 60 for key in (keys.record, keys.log)] == [True, True]


def test_part_that_runs_again_logs_no_piece_twice(site, records, leases):
    leases.claim(lease("a"))
    leases.report(lease("a"), 0.5, 0, pieces("one", "two"))
    run_out(site)
    leases.claim(lease("b"))
    leases.report(lease("b"), 0.9, 0, pieces("one", "two", "three"))
    assert [segment.text for segment in records.read_log("job", LOG_START, 0)[1]] == ["one", "two", "three"]
