import asyncio
import inspect
import threading
from pathlib import Path

import pytest

from rig import media, until, words
from speechfleet.client import AsyncFleet, AsyncJob, Fleet, Job
from speechfleet.contract import JobCancelled, JobFailed, WaitTimeout
from speechfleet.contract.requests import REQUESTS

pytestmark = pytest.mark.both_transports


def test_async_client_has_every_public_name_of_the_blocking_client():
    for plain, own in ((Fleet, AsyncFleet), (Job, AsyncJob)):
        assert {name for name in vars(plain) if name[0] != "_"} <= set(vars(own))
    assert inspect.signature(AsyncFleet.transcribe) == inspect.signature(Fleet.transcribe)


def test_jobs_are_sent_awaited_and_streamed_without_blocking_the_loop(served, sample):
    async def work():
        async with AsyncFleet(config=served.client_config) as fleet:
            held = await fleet.call("echo", {"until": str(go := Path("go").absolute())})
            with pytest.raises(WaitTimeout, match="0.2 s"):
                await held.result(0.2)
            jobs = await asyncio.gather(*(fleet.call("echo", number) for number in range(50)))
            results = asyncio.gather(*(job.result(60) for job in jobs))
            assert await jobs[-1].state == "queued"
            go.touch()
            assert [each.value for each in await results] == list(range(50))
            transcription = await fleet.job((await fleet.transcribe(sample)).id)
            assert words(" ".join([each.text async for each in transcription.stream(60)])) == words(
                media.TEXT
            )
            with pytest.raises(JobFailed, match="no"):
                await (await fleet.call("echo", {"raise": "no"})).result(60)
            Path("list.csv").write_text("payload\n1\n")
            assert (await fleet.batch("list.csv", "out", unit="echo")).succeeded == 1
            assert (await fleet.voices.list())[0].generation == 0

    asyncio.run(work())


@pytest.mark.redis_only
def test_caller_cancelled_in_admission_leaves_no_job_running(site):
    site.config.write_text(site.config.read_text() + "\n[admission]\nmax_active = 1\n")

    async def work():
        async with AsyncFleet(config=site.config) as fleet:
            first, second = await fleet.call("echo"), asyncio.create_task(fleet.call("echo"))
            await asyncio.to_thread(until, lambda: site.fleet.status().admission.waiting)
            second.cancel()
            await asyncio.to_thread(until, lambda: not site.fleet.status().admission.waiting, 5)
            await first.cancel()
            assert [job.id for job in await fleet.jobs()] == [first.id]

    asyncio.run(work())


@pytest.mark.redis_only
def test_many_waits_take_few_threads_and_delay_no_other_call(site):
    async def work():
        async with AsyncFleet(config=site.config) as fleet:
            jobs = [await fleet.call("echo") for _ in range(300)]
            waits = [asyncio.create_task(job.result()) for job in jobs]
            waits += [asyncio.create_task(anext(job.stream())) for job in jobs]
            await asyncio.to_thread(until, lambda: site.redis.info("clients")["blocked_clients"] > 500)
            assert sum(each.name.startswith("speechfleet") for each in threading.enumerate()) <= 64
            assert all([await job.cancel() for job in jobs])
            errors = await asyncio.gather(*waits, return_exceptions=True)
            assert {type(each) for each in errors} == {JobCancelled}

    asyncio.run(work())


def test_signatures_name_every_field_and_option():
    for task, kind in REQUESTS.items():
        names = inspect.signature(getattr(Fleet, task.partition(".")[2])).parameters.keys()
        assert names >= {*kind.model_fields, "priority", "idempotency_key", "link"}
