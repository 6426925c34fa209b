"""Correcting a stored job's transcript."""

import asyncio
import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from rig import until
from rig.site import UNITS, Site
from speechfleet.client import AsyncFleet, Fleet
from speechfleet.contract import FleetError, UnknownJob
from speechfleet.store import keys
from speechfleet.store.jobs import editing


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    tables = f"""{UNITS}
        [residency]
        max_units = 0
        [gateway]
        keys.ours.key = "ours"
        keys.theirs.key = "theirs"
    """
    with Site(tmp_path_factory.mktemp("editing"), tables=tables) as site:
        site.worker("w1", "--units", "asr,echo")
        site.gateway("ours")
        site.ours = site.closing(Fleet(gateway_url=site.base, api_key="ours"))
        yield site


@pytest.fixture
def job(site, sample):
    job = site.ours.transcribe(sample, words=True, metadata={"call": 7})
    job.result(120)
    return job


def words_of(transcript):
    return [word.word.strip(".,") for segment in transcript.segments for word in segment.words]


def celery_result(results, job):
    return json.loads(results.get(keys.result(job.id)))


def test_every_later_download_has_the_correction(site, job):
    before = job.result()
    edited = job.edit(replace={words_of(before)[1]: "Zanzibar"})
    assert words_of(edited)[1] == "Zanzibar"
    assert edited.metadata == {"call": 7}
    for fleet in (site.ours, site.fleet):
        again = fleet.job(job.id)
        assert again.result() == edited
        assert list(again.stream()) == edited.segments
    for format in ("json", "text", "md", "srt", "vtt", "tsv"):
        assert "Zanzibar" in site.http.get(f"/v1/jobs/{job.id}", params={"format": format}).text
    assert site.run("jobs", "wait", job.id).stdout == f"{edited.text}\n"
    stored = celery_result(site.redis, job)
    assert (stored["status"], stored["result"]["text"]) == ("SUCCESS", edited.text)


def test_edit_keeps_the_jobs_expiry(site, job):
    until(lambda: site.redis.ttl(keys.record(job.id)) > 0)
    for key in (keys.record(job.id), keys.result(job.id)):
        site.redis.expire(key, 500)
    job.edit(segments={0: "Hello."})
    assert all(0 < site.redis.ttl(key) <= 500 for key in (keys.record(job.id), keys.result(job.id)))


def test_edit_that_loses_a_race_is_made_again_on_the_winners_result(site, job, monkeypatch):
    job.edit(segments={0: "one two"})
    apply_edit = editing.apply_edit

    def after_a_rival(transcript, edit):
        monkeypatch.setattr(editing, "apply_edit", apply_edit)
        job.edit(replace={"one": "1"})
        return apply_edit(transcript, edit)

    monkeypatch.setattr(editing, "apply_edit", after_a_rival)
    assert site.fleet.job(job.id).edit(replace={"two": "2"}).segments[0].text == "1 2"


def test_many_edits_at_once_all_land(site, job):
    job.edit(segments={0: " ".join(f"old{number}" for number in range(8))})
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: job.edit(replace={f"old{number}": f"new{number}"}), range(8)))
    assert words_of(job.result())[:8] == [f"new{number}" for number in range(8)]
    assert celery_result(site.redis, job)["result"]["text"] == job.result().text


def test_repeated_request_is_applied_once(site, job):
    def send(nonce, **body):
        return site.http.post(f"/v1/jobs/{job.id}/edit", params={"nonce": nonce}, json=body).json()

    send(uuid.uuid4(), segments={"0": "Ann met Bo."})
    nonce, swap = uuid.uuid4(), {"Ann": "Bo", "Bo": "Ann", "Cy": "Di"}
    assert send(nonce, replace=swap)["unmatched"] == ["Cy"]
    send(uuid.uuid4(), replace={"met": "saw"})
    assert send(nonce, replace=swap)["result"]["segments"][0]["text"] == "Bo saw Ann."


def test_only_the_owner_can_edit(site, job):
    before = job.result()
    theirs = {"Authorization": "Bearer theirs"}
    reply = site.http.post(f"/v1/jobs/{job.id}/edit", json={"segments": {"0": "No."}}, headers=theirs)
    assert reply.status_code == 404
    assert job.result() == before


def test_async_job_edits_and_says_what_it_did_not_find(site, job, caplog):
    async def edit():
        async with AsyncFleet(gateway_url=site.base, api_key="ours") as fleet:
            return await (await fleet.job(job.id)).edit(segments={0: "Hi."}, speakers={"Nobody": "Ann"})

    assert asyncio.run(edit()).segments[0].text == "Hi."
    assert "has no 'Nobody'" in caplog.text


def test_what_cannot_be_edited_is_refused_and_unchanged(site, job):
    before = job.result()
    with pytest.raises(FleetError, match="There is no segment 99"):
        job.edit(replace={words_of(before)[0]: "x"}, segments={99: "x"})
    assert job.result() == before
    queued = site.ours.transcribe(b"audio", unit="asr-fast")
    failed, call = site.ours.transcribe(b"no sound"), site.ours.call("echo", "x")
    until(lambda: failed.state == "failed")
    for other, reason in ((queued, "is queued"), (failed, "is failed"), (call, "Only a transcript")):
        with pytest.raises(FleetError, match=f"invalid_request.*{reason}"):
            other.edit(replace={"a": "b"})
    job.delete()
    with pytest.raises(UnknownJob):
        job.edit(replace={"a": "b"})


def test_workers_correct_a_celery_result_that_the_client_cannot_reach(tmp_path, sample):
    with Site(tmp_path) as site:
        url = site.url[:-1] + "1"
        site.worker("w1", "--units", "asr", env={"SPEECHFLEET_RESULT_URL": url})
        results = site.closing(redis.Redis.from_url(url))
        job = site.fleet.transcribe(sample)
        job.result(120)
        edited = job.edit(segments={0: "Hello."})
        until(lambda: celery_result(results, job)["result"]["text"] == edited.text)
        assert results.ttl(keys.result(job.id)) > 0
