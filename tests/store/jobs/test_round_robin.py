"""Keys share a queue in round robin."""

import json
import random

import pytest

from rig import until
from speechfleet.client.options import SubmitOptions
from speechfleet.contract.keys import Caller
from speechfleet.contract.requests import CallRequest
from speechfleet.store import keys


def send(site, owner, line=""):
    transport = site.fleet._transport.acting_for(Caller(owner))
    request = CallRequest(unit="echo", payload={"note": "ran", "line": line or owner})
    return transport.finish(transport.submit(request, SubmitOptions(), None))


def queued(site):
    return [json.loads(each)["headers"]["id"] for each in site.redis.lrange("unit.echo", 0, -1)][::-1]


@pytest.mark.parametrize(("large", "small"), [("a", "b"), (None, "b"), ("a", None)])
def test_job_starts_near_the_head_of_another_keys_backlog(site, large, small):
    backlog = [send(site, large, "large") for _ in range(5000 if large and small else 100)]
    few = [send(site, small, "small") for _ in range(3)]
    order = queued(site)
    assert all(order.index(each) <= 2 * number + 2 for number, each in enumerate(few))
    assert [each for each in order if each not in few] == backlog
    if large and small:
        site.worker()
        until(lambda: len(site.lines("ran")) > 7)
        assert site.lines("ran")[:7].count("small") == 3


def test_any_mix_keeps_each_keys_order_and_every_message_where_recovery_expects_it(site):
    rng, sent = random.Random(1), {}
    for _ in range(600):
        if sent and rng.random() < 0.2:
            gone = rng.choice(list(sent))
            site.fleet.job(gone).cancel()
            del sent[gone]
        else:
            owner = rng.choice(["a", "a", "a", "b", "c", None])
            sent[send(site, owner, "x")] = owner
    order = queued(site)
    assert [tag.split()[2].partition("/")[0] for tag in site.redis.zrange(keys.SENT, 0, -1)] == order
    for owner in ("a", "b", "c", None):
        assert [each for each in order if sent[each] == owner] == [
            each for each in sent if sent[each] == owner
        ]
    assert {sent[each] for each in order[:20]} == {"a", "b", "c", None}


def test_key_that_cancels_its_backlog_is_not_left_at_the_back(site):
    for _ in range(50):
        send(site, "a")
        send(site, "b")
    site.fleet._transport.acting_for(Caller("b", is_admin=False)).cancel_all(None)
    job_id = send(site, "b")
    assert queued(site).index(job_id) <= 2
