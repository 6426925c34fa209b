"""Submitting a group of jobs in one call, on a real Redis."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from rig import until
from rig.site import UNITS, Site
from speechfleet.client.options import AUDIO_PLACEHOLDER, SubmitOptions
from speechfleet.client.transports.base import Submission
from speechfleet.contract import FleetBusy, FleetUnreachable
from speechfleet.contract.keys import Caller, Quotas
from speechfleet.contract.requests import CallRequest, TranscribeRequest
from speechfleet.store import keys


@pytest.fixture
def limited(tmp_path):
    with ExitStack() as stack:
        yield lambda limits: stack.enter_context(Site(tmp_path, tables=f"[admission]\n{limits}\n{UNITS}"))


def options(timeout=0):
    return SubmitOptions(admission_timeout=timeout, nonce=str(uuid.uuid4()))


def calls(payloads, unit="echo", timeout=0):
    return [Submission(CallRequest(unit=unit, payload=each), options(timeout), None) for each in payloads]


def clips(audios):
    return [Submission(TranscribeRequest(audio=AUDIO_PLACEHOLDER), options(), each) for each in audios]


def send(site, group, caller=None):
    transport = site.fleet._transport.acting_for(caller) if caller else site.fleet._transport
    return transport.finish(transport.submit_many(group))


def queued(site):
    """The ids of the queued jobs, in the order that a worker would fetch them."""
    return [json.loads(each)["headers"]["id"] for each in reversed(site.redis.lrange("unit.echo", 0, -1))]


def stored(site):
    return sorted(path.read_bytes() for path in site.data.glob("storage/**/*") if path.is_file())


def test_group_keeps_its_order_in_the_queue_its_tags_and_the_lists(site):
    ids = send(site, calls(range(100))) + send(site, calls(range(100)))
    assert queued(site) == ids
    assert [tag.split()[2].removesuffix("/0") for tag in site.redis.zrange(keys.SENT, 0, -1)] == ids
    assert [job.id for job in site.fleet.jobs(limit=1000)] == ids[::-1]


def test_group_takes_as_many_scripts_as_one_job(site):
    def scripts(group):
        site.redis.config_resetstat()
        send(site, group)
        return site.redis.info("commandstats")["cmdstat_evalsha"]["calls"]

    assert scripts(calls(range(100))) == scripts(calls([0])) == 1
    assert scripts(clips([b"a"] * 20)) == scripts(clips([b"a"]))


def test_group_that_is_sent_again_adds_only_its_new_jobs(site):
    group = calls(range(3)) + clips([b"a", b"b"])
    first = send(site, group[1:4])
    assert send(site, group)[1:4] == first
    assert (len(site.fleet.jobs()), len(queued(site)), stored(site)) == (5, 3, [b"a", b"b"])


def test_each_refusal_is_its_own_jobs_reply(site):
    replies = send(site, [*calls([0], unit="nothing"), *clips([b"a", "gone.wav", b"b"]), *calls([1])])
    codes = [getattr(each, "code", None) for each in replies]
    assert codes == ["unknown_unit", None, "input_missing", None, None]
    assert (stored(site), site.redis.zcard(keys.UPLOADS)) == ([b"a", b"b"], 0)


def test_group_stops_exactly_at_a_limit_and_keeps_no_place(limited):
    site = limited("max_active = 5")
    group = calls(range(9))
    assert send(site, group) == [each.options.nonce for each in group[:5]]
    with pytest.raises(FleetBusy, match="max_active 5/5"):
        send(site, group[5:])
    assert (len(queued(site)), site.fleet.status().admission.waiting) == (5, 0)


def test_audio_is_copied_only_for_the_jobs_that_have_room(limited):
    site = limited("max_backlog = 2")
    assert len(send(site, clips([b"a", b"b", "never opened.wav", b"d"]))) == 2
    assert stored(site) == [b"a", b"b"]


def test_group_stops_at_a_quota_and_leaves_no_copy_behind(site):
    caller = Caller(name="ann", quotas=Quotas(max_active=2))
    assert len(send(site, clips([b"a", b"b", b"c", b"d"]), caller)) == 2
    assert (stored(site), site.redis.zcard(keys.UPLOADS)) == ([b"a", b"b"], 0)


def test_groups_of_two_keys_are_queued_round_robin(site):
    first, second = (send(site, calls(range(4)), Caller(name=name)) for name in ("ann", "bob"))
    order = queued(site)
    assert [each for each in order if each in first] == first
    assert [each for each in order if each in second] == second
    assert order.index(second[0]) < order.index(first[2])


def test_only_a_groups_first_job_goes_before_a_producer_that_waits(limited):
    site = limited("max_active = 3")
    holders = send(site, calls(range(3)))
    with ThreadPoolExecutor() as pool:
        group = pool.submit(send, site, calls(range(3), timeout=60))
        until(lambda: site.fleet.status().admission.waiting == 1)
        single = pool.submit(site.fleet.call, "echo")
        until(lambda: site.fleet.status().admission.waiting == 2)
        site.redis.delete(keys.index("open"))  # Frees all three of admission's slots at the same moment.
        assert [*group.result(), single.result().id] == queued(site)[len(holders) :]
    assert len(group.result()) == 1


def test_group_leaves_the_last_tenth_of_redis_free(site):
    send(site, calls([0]))
    maxmemory = round((site.redis.info("memory")["used_memory"] + 4 * 2**20) / 0.9)
    site.redis.config_set("maxmemory", maxmemory)
    group, count = calls(["x" * 20_000] * 400), 0
    with pytest.raises(FleetUnreachable, match="redis_full"):  # noqa: PT012
        while True:
            count += len(send(site, group[count : count + 30]))
    assert count > 30
    assert site.redis.info("memory")["used_memory"] < 0.92 * maxmemory


def test_large_results_are_collected_a_few_at_a_time(served):
    ids = send(served, calls(["x" * 600_000] * 3))
    served.fleet.job(ids[-1]).result(60)
    transport = served.fleet._transport
    assert [len(each.result["value"]) for each in transport.outcomes(ids)] == [600_000] * 2
    assert [each and each.state for each in transport.outcomes(["unknown", ids[2]])] == [None, "succeeded"]
