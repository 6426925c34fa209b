import json

import pytest

from speechfleet.contract import Segment
from speechfleet.contract.status import JobError, Timings
from speechfleet.store import keys
from speechfleet.store.jobs import recovery
from speechfleet.store.jobs.admission import AdmissionQueue
from speechfleet.store.jobs.leases import NEXT_PART, Costs, Lease, Leases, Outcome, PutBack
from speechfleet.store.jobs.output_log import LogReader, read_log
from speechfleet.store.jobs.parts import Parts
from speechfleet.store.jobs.records import Records
from speechfleet.store.jobs.spec import JobSpec

RETENTION = '{"seconds": 60, "results": "here"}'


def lease(token, part=0):
    return Lease(job_id="job", part=part, token=token, worker_id=token, pid=1)


def report(leases, held, first, *texts, share=0.1):
    return leases.report(held, share, first, texts, [Segment(start=0, end=1, text=text) for text in texts])


def logged(site):
    return [segment["text"] for segment in LogReader().take(read_log(site.redis, "job", "0"))]


@pytest.fixture
def records(site):
    records = Records(site.redis)
    records.adopt("job", JobSpec(task="speechfleet.call", unit="echo", priority="normal"), "echo")
    return records


@pytest.fixture
def leases(site, records):
    return Leases(site.redis)


@pytest.fixture
def three_parts(site, leases):
    """The leases on the three parts of a long job."""
    first = leases.claim(lease("a")).lease
    Parts(site.redis).plan(first, 180, 3)
    return [first, *(leases.claim(lease(token, NEXT_PART)).lease for token in "bc")]


def finish(site, held, place="middle", pieces=0):
    return Parts(site.redis).finish(held, place, pieces, Costs(Timings(decode=1), 1))


def commit(leases, held, ending):
    return leases.commit(Outcome(held, json.dumps(ending) if isinstance(ending, dict) else ending))[0]


def expire_lease(site):
    site.redis.zadd(keys.LEASES, {"job/0": 1})
    recovery.reap(site.redis)


def test_part_has_one_holder_and_a_repeated_claim_is_one_try(leases):
    assert leases.claim(lease("a")).record.info.state == "running"
    assert leases.claim(lease("b")) is None
    assert leases.claim(lease("a")).record.info.tries == 1


def test_holder_that_was_replaced_can_write_nothing(site, records, leases):
    leases.claim(lease("old"))
    expire_lease(site)
    leases.claim(lease("new"))
    assert not leases.renew(lease("old"))
    assert report(leases, lease("old"), 0, "stale") == "lost"
    assert finish(site, lease("old")) == "lost"
    assert commit(leases, lease("old"), {"value": "stale"}) == "lost"
    leases.release([(lease("old"), None)], RETENTION)
    assert commit(leases, lease("new"), {"value": "fresh"}) == "committed"
    assert records.get("job").info.result["value"] == "fresh"
    assert site.redis.ttl(keys.record("job")) == -1


def test_late_holder_keeps_a_part_that_nobody_took(site, records, leases):
    leases.claim(lease("late"))
    expire_lease(site)
    assert records.state("job") == "queued"
    assert leases.renew(lease("late"))
    assert records.state("job") == "running"
    assert leases.claim(lease("other")) is None


def test_leases_that_expired_while_redis_was_down_are_spared(site, leases):
    leases.claim(lease("a"))
    site.redis.zadd(keys.LEASES, {"job/0": 1})
    site.redis.hset(keys.RECOVERY_CLOCK, "at", 1)
    assert recovery.reap(site.redis, 7) == pytest.approx(7, abs=0.01)
    recovery.reap(site.redis)
    assert (site.redis.llen("unit.echo.high"), leases.claim(lease("b"))) == (0, None)


def test_first_outcome_stands(site, records, leases):
    leases.claim(lease("a"))
    assert records.cancel("job")
    assert report(leases, lease("a"), 0, "late") == finish(site, lease("a")) == "ended"
    assert commit(leases, lease("a"), {"value": 1}) == "had ended"
    assert not records.cancel("job")
    assert records.get("job").info.result is None


def test_outcome_is_offered_for_publishing_until_it_is_released(site, leases):
    leases.claim(lease("a"))
    commit(leases, lease("a"), {"value": 1})
    expire_lease(site)
    recovery.reap(site.redis)
    (claim,) = leases.claim_unpublished(lease("b").model_copy(update={"job_id": ""}))
    assert (claim.lease, claim.record.state, site.redis.llen("unit.echo.high")) == (
        lease("b"),
        "succeeded",
        0,
    )
    leases.release([(lease("b"), None)], RETENTION)
    assert (leases.claim(lease("c")), leases.renew(lease("b"))) == (None, False)
    assert [0 < site.redis.ttl(key("job")) <= 60 for key in (keys.record, keys.log)] == [True, True]


def test_job_that_is_deleted_while_it_is_published_is_named(records, leases):
    leases.claim(lease("a"))
    commit(leases, lease("a"), {"value": 1})
    records.delete(records.get("job"))
    assert leases.release([(lease("a"), None)], RETENTION) == ["job"]


def test_part_that_runs_again_goes_on_after_its_last_batch(site, records, leases):
    leases.claim(lease("a"))
    for _ in range(2):
        report(leases, lease("a"), 0, "one", "two", share=0.5)
    expire_lease(site)
    assert leases.claim(lease("b")).values == ["one", "two"]
    report(leases, lease("b"), 2, "three", share=0.75)
    assert (logged(site), records.get("job").info.progress) == (["one", "two", "three"], 0.75)


def test_parts_that_finish_out_of_order_are_read_in_order(site, records, leases, three_parts):
    assert [held.part for held in three_parts] == [0, 1, 2]
    assert (leases.claim(lease("d", NEXT_PART)), site.redis.llen("unit.echo")) == (None, 0)
    for held in reversed(three_parts):
        report(leases, held, 0, held.token)
    assert (logged(site), records.get("job").info.progress) == (["a"], 0.3)
    assert [finish(site, three_parts[2], "last"), finish(site, three_parts[0]), logged(site)] == [
        0,
        0,
        ["a", "b"],
    ]
    assert (finish(site, three_parts[1]), logged(site)) == (3, ["a", "b", "c"])
    assert list(Parts(site.redis).values("job", 3)) == [["a"], ["b"], ["c"]]
    assert leases.claim(lease("again")) is None


def test_header_that_is_wrong_either_way_loses_no_part(site, leases, three_parts):
    assert [finish(site, held) for held in three_parts] == [0, 0, 0]
    fourth = leases.claim(lease("d", NEXT_PART)).lease
    assert [Parts(site.redis).agree_seam("job", 4, sample) for sample in (7, 8, None)] == [7, 7, 7]
    fifth = leases.claim(lease("e", NEXT_PART)).lease
    assert (finish(site, fifth, "beyond"), finish(site, fourth, "last")) == (0, 4)


def test_one_part_publishes_and_a_retry_keeps_the_finished_ones(site, records, leases, three_parts):
    finish(site, three_parts[0])
    error = JobError(code="unit_failed", message="")
    assert [commit(leases, held, error) for held in three_parts[1:]] == ["committed", "elsewhere"]
    leases.release([(three_parts[1], None)], RETENTION)
    assert records.retry(records.get("job"), "token") == "retried"
    assert [leases.claim(lease(token, NEXT_PART)).lease.part for token in "de"] == [1, 2]
    assert [site.redis.ttl(key("job")) for key in (keys.record, keys.log, keys.parts)] == [-1] * 3


def test_part_is_not_closed_over_pieces_that_redis_has_lost(site, leases, three_parts):
    assert report(leases, three_parts[0], 0, "one") is None
    assert report(leases, three_parts[0], 2, "three") == "behind"
    assert [finish(site, three_parts[0], pieces=pieces) for pieces in (2, 1)] == ["behind", 0]


@pytest.mark.parametrize(
    "closings",
    [
        [(0, "middle"), (1, "beyond")],
        [(1, "middle"), (0, "last")],
        [(2, "last"), (1, "last")],
        [(2, "last"), (1, "beyond")],
        [(1, "last"), (2, "middle")],
    ],
)
def test_parts_that_disagree_on_the_recordings_end_are_refused(site, three_parts, closings):
    assert [finish(site, three_parts[part], place) for part, place in closings] == [0, "changed"]


def test_part_that_was_wrongly_taken_to_lie_beyond_the_end_is_opened_again(site, leases, three_parts):
    assert [finish(site, held, "beyond") for held in three_parts[1:]] + [finish(site, three_parts[0])] == [
        0,
        0,
        0,
    ]
    assert leases.claim(lease("d", NEXT_PART)).lease.part == 1


def test_later_parts_claims_do_not_carry_the_request_again(site, records):
    spec = JobSpec(task="speechfleet.speak", unit="tts", priority="normal", fields={"text": "a" * 1_000_000})
    records.adopt("book", spec, "tts")
    leases, template = Leases(site.redis), lease("next", NEXT_PART).model_copy(update={"job_id": "book"})
    Parts(site.redis).plan(
        leases.claim(template.model_copy(update={"part": 0, "token": "first"})).lease, 60_000, 1000
    )
    before = site.redis.info("stats")["total_net_output_bytes"]
    claims = leases.claim_next(template, 20, helpers_wanted=False)
    assert [(each.lease.part, each.record.spec) for each in claims] == [(part, spec) for part in range(1, 21)]
    assert site.redis.info("stats")["total_net_output_bytes"] - before < 1_100_000


@pytest.mark.parametrize("at_once", [1, 9])
def test_long_job_takes_turns_with_each_other_key_and_not_with_its_own(site, at_once):
    records, leases = Records(site.redis), Leases(site.redis)

    def send(owner, count):
        spec = JobSpec(task="speechfleet.call", unit="echo", priority="normal", owner=owner)
        AdmissionQueue(site.redis).enter({f"{owner}{number}": spec for number in range(count)}, {})

    send("b", 3)
    (first,) = leases.take_riders(Lease.new("w", 1, None), 1, "echo", ["unit.echo"])
    Parts(site.redis).plan(first.lease, 6_000, 100)
    send("a", 1)
    send("c", 3)
    claims = []
    while len(claims) < 9:
        template = Lease.new("w", 1, None, "b0", NEXT_PART)
        taken, again = (leases.claim_next(template, at_once, helpers_wanted=False) for _ in range(2))
        assert [each.lease for each in taken] == [each.lease for each in again]
        claims += taken
    assert " ".join(each.lease.job_id for each in claims) == "c0 a0 b0 c1 b0 c2 b0 b0 b0"
    assert [records.get(job_id).state for job_id in ("b1", "c2")] == ["queued", "running"]
    assert site.redis.llen("unit.echo") == 2


def test_claim_of_many_that_is_sent_twice_gives_the_same_riders(site):
    jobs = [site.fleet.call("echo") for _ in range(3)]
    leases, template = Leases(site.redis), Lease.new("w", 1, None)
    first, again = (
        [each.lease for each in leases.take_riders(template, 2, "echo", ["unit.echo"])] for _ in range(2)
    )
    assert (first, [each.job_id for each in first]) == (again, [job.id for job in jobs[:2]])
    leases.put_back(*map(PutBack, first))
    tags = [
        json.loads(each)["properties"]["delivery_tag"] for each in site.redis.lrange("unit.echo", 0, -1)[::-1]
    ]
    assert (tags, [tag.split()[2] for tag in tags]) == (sorted(tags), [f"{job.id}/0" for job in jobs])
