from speechfleet.client.options import SubmitOptions
from speechfleet.contract.keys import Caller
from speechfleet.contract.requests import CallRequest
from speechfleet.store import keys
from speechfleet.store.jobs import recovery
from speechfleet.store.jobs.leases import Costs, Lease, Leases, Outcome


def test_usage_is_counted_once_through_a_crash_a_repeated_commit_a_cancel_and_a_retry(site):
    def claim(token):
        return leases.claim(Lease(job_id=job.id, part=0, token=token, worker_id="w", pid=1)).lease

    def commit(lease, device_seconds, audio_seconds):
        return leases.commit(
            Outcome(lease, "{}", Costs(None, device_seconds), {"audio_seconds": audio_seconds})
        )

    transport = site.fleet._transport.acting_for(Caller("a"))
    job = site.fleet.job(transport.finish(transport.submit(CallRequest(unit="echo"), SubmitOptions(), None)))
    leases = Leases(site.redis)
    crashed = claim("crashed")
    site.redis.zadd(keys.LEASES, {f"{job.id}/0": 1})
    recovery.reap(site.redis)
    stopped = claim("stopped")
    assert commit(crashed, 100, 100) == ["lost"]
    site.redis.hset(keys.record(job.id), mapping={"seconds": 60, "progress": 0.5})
    job.cancel()
    for _ in range(2):
        commit(stopped, 2, 60)
    assert [(each.jobs, each.audio_seconds, each.device_seconds) for each in site.fleet.usage()] == [
        (1, 30, 2)
    ]
    leases.give_up(stopped)
    job.retry()
    last = claim("last")
    for _ in range(2):
        commit(last, 3, 60)
    assert [
        (each.key, each.jobs, each.audio_seconds, each.device_seconds) for each in site.fleet.usage()
    ] == [("a", 1, 60, 5)]
