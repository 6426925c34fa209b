"""Malformed entries on a unit's queue. An idle worker reads one through kombu, and a busy one as a rider."""

import json
import uuid
from contextlib import contextmanager

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from rig import until
from rig.messages import entries, entry, nested
from speechfleet.contract.status import ENDED
from speechfleet.store import keys
from speechfleet.store.jobs.messages import read_dead_letters, read_message

PATHS = pytest.mark.parametrize("as_rider", [False, True], ids=["kombu", "rider"])


@contextmanager
def sending(site, as_rider):
    """Wraps a block that pushes entries, and then checks that the next job runs in the same device process."""
    go = site.folder / str(uuid.uuid4())
    first = site.fleet.call("echo", {"about": 1} | ({"until": str(go)} if as_rider else {}))
    until(lambda: first.state == ("running" if as_rider else "succeeded"))
    yield
    after = site.fleet.call("echo", {"about": 1})
    go.touch()
    assert after.result(30).value["pid"] == first.result(30).value["pid"]


@PATHS
@pytest.mark.parametrize(
    ("body", "headers", "reason"),
    [
        (f'[[], {{"payload": {nested(500)}}}, {{}}]', {}, "nested more than 200 deep"),
        (f'[[], {{"payload": {nested(220)}}}, {{}}]', {}, "nested more than 200 deep"),
        (f'[[], {{}}, {{"chain": {nested(500)}}}]', {}, "nested more than 200 deep"),
        ('[[], {"payload": 1}]', {}, "[args, kwargs, embed]"),
        ("{oops", {}, "can't be read as JSON"),
        ("[[], {}, {}]", {"eta": "soon"}, "eta"),
        ("[[], {}, {}]", {"task": "celery.chord_unlock"}, "names no task"),
    ],
    ids=range(7),
)
def test_bad_message_with_an_id_fails_its_own_job(served, as_rider, body, headers, reason):
    with sending(served, as_rider):
        job_id = str(uuid.uuid4())
        served.redis.lpush("unit.echo", entry(job_id, body, **headers))
    error = served.fleet.job(job_id).info().error
    assert error.code == "invalid_request"
    assert reason in error.message
    assert json.loads(until(lambda: served.redis.get(keys.result(job_id))))["status"] == "FAILURE"


@PATHS
def test_entry_with_no_id_is_set_aside_for_a_while_and_doctor_shows_it(served, as_rider):
    served.redis.delete(keys.DEAD_LETTERS)
    with sending(served, as_rider):
        served.redis.lpush("unit.echo", b"\xff confidential", "", nested(100_000), entry(None))
    letters = read_dead_letters(served.redis)
    assert len(letters) == 4
    assert letters[-1].entry == "\\xff confidential"
    assert 0 < served.redis.ttl(keys.DEAD_LETTERS) <= 7 * 86_400
    assert "confidential" not in served.log("w1")
    if as_rider:
        found = json.loads(served.run("doctor", "--json").stdout)
        messages = [each["message"] for each in found if each["subject"] == "dead letters"]
        assert sum(int(message.split()[0]) for message in messages) == 4


def test_dead_letters_are_bounded(served):
    with sending(served, False):
        served.redis.lpush("unit.echo", *["x" * 100_000] * 110)
    assert [len(each.entry) for each in read_dead_letters(served.redis)] == [64 * 2**10] * 100


@PATHS
@pytest.mark.slow
@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(entries("THE-ID"), min_size=8, max_size=8))
def test_any_entry_ends_its_job_or_is_set_aside_and_the_next_job_runs(served, as_rider, drawn):
    sent = [each.replace(b"THE-ID", uuid.uuid4().hex.encode()) for each in drawn]
    served.redis.delete(keys.DEAD_LETTERS)
    with sending(served, as_rider):
        for each in sent:
            served.redis.lpush("unit.echo", each)
            until(lambda: as_rider or not served.redis.exists("unit.echo"))
    ids = [read_message(each).job_id for each in sent]
    for job_id in filter(None, ids):
        until(lambda: served.redis.hget(keys.record(job_id), "state") in ENDED)  # noqa: B023
        until(lambda: served.redis.ttl(keys.record(job_id)) > 0)  # noqa: B023
        assert json.loads(served.fleet.job(job_id).info().model_dump_json())["id"] == job_id
    assert served.redis.llen(keys.DEAD_LETTERS) == ids.count(None)
    assert "Traceback" not in served.log("w1")
