"""What workers publish when their settings change, or differ from each other's."""

import json

import numpy as np
import pytest

from rig import media, until
from speechfleet.contract import JobRefused
from speechfleet.host.settings_loader import load_settings
from speechfleet.store import keys
from speechfleet.store.fleet.declaration import Declaration

EXTRA = {"SPEECHFLEET_UNITS__EXTRA__KIND": "function", "SPEECHFLEET_UNITS__EXTRA__LOADER": "rig.loaders:load"}


def test_unit_goes_once_its_worker_is_back_without_it_and_not_before(site):
    first = site.worker(env=EXTRA)
    until(lambda: site.redis.hexists(keys.UNIT_INFO, "extra"))
    site.kill(first)
    job = site.fleet.call("extra")
    site.worker()
    until(lambda: not site.redis.hexists(keys.UNIT_INFO, "extra"))
    with pytest.raises(JobRefused, match="unknown_unit"):
        site.fleet.call("extra")
    assert not site.redis.hexists(keys.UNIT_VOICES, "extra")
    assert site.run("jobs", "cancel", "--all", "--unit", "extra").returncode == 0
    assert job.state == "cancelled"


def test_unit_of_another_machines_worker_stays_for_a_week_after_it(site):
    settings = load_settings(site.config)
    own = Declaration(site.redis, settings)
    units = settings.units | {"extra": settings.units["echo"]}
    Declaration(site.redis, settings.model_copy(update={"units": units})).publish()
    (theirs,) = site.redis.zrange(keys.DECLARATIONS, 0, -1)
    own.publish()
    for days, stays in ((6, True), (2, False)):
        site.redis.zincrby(keys.DECLARATIONS, -days * 86_400, theirs)
        own.publish()
        own.publish()
        assert site.redis.hexists(keys.UNIT_INFO, "extra") == stays


def test_next_heartbeat_publishes_all_again_after_redis_is_emptied(site):
    declaration = Declaration(site.redis, load_settings(site.config))
    declaration.publish()
    before = site.redis.hgetall(keys.UNIT_INFO), site.redis.get(keys.STORAGE_URL)
    site.redis.flushall()
    declaration.publish()
    assert (site.redis.hgetall(keys.UNIT_INFO), site.redis.get(keys.STORAGE_URL)) == before


def test_workers_that_disagree_leave_the_first_value_and_both_are_named(site, sample):
    first = site.worker("w1", "--units", "echo")
    until(lambda: site.redis.exists(keys.STORAGE_URL))
    published = site.redis.mget(keys.STORAGE_URL, keys.ADMISSION)
    site.worker("w2", env={"SPEECHFLEET_STORAGE_URL": "other", "SPEECHFLEET_ADMISSION__MAX_ACTIVE": "7"})
    until(lambda: site.log("w2").count("Workers disagree") == 2)
    message = f"Workers disagree on storage_url: {published[0]} on w1; {site.folder / 'other'} on w2."
    findings = {each["message"]: each["level"] for each in json.loads(site.run("doctor", "--json").stdout)}
    assert message in site.log("w2")
    assert findings[message] == "fail"
    assert any('{"max_active":7} on w2' in each for each in findings)
    job = site.fleet.transcribe(sample)
    until(lambda: "storage_failed" in (job.info().activity or ""))
    assert site.redis.mget(keys.STORAGE_URL, keys.ADMISSION) == published
    assert job.state == "queued"
    first.terminate()
    until(lambda: site.redis.get(keys.STORAGE_URL) == str(site.folder / "other"))


@pytest.mark.slow
def test_job_that_two_models_worked_on_says_so_and_each_workers_model_is_shown(site, tmp_path):
    site.gateway()
    site.worker("old", "--units", "asr", env={"SPEECHFLEET_THREADS": "1"})
    path = media.save(
        tmp_path / "a.flac", np.tile(np.append(media.speech(), media.silence(20)), 4), codec="flac"
    )
    assert site.fleet.transcribe(path, language="en").result(120).warnings == []
    site.fleet.evict(hold=600)
    tiny = {
        "SPEECHFLEET_UNITS__ASR__MODEL": "openai/whisper-tiny",
        "SPEECHFLEET_UNITS__ASR__REVISION": "main",
    }
    site.worker("new", "--units", "asr", env=tiny)
    assert sorted(site.http.get("/v1/models/asr").json()["workers"], key=str) == [
        {"name": "new", "model": "openai/whisper-tiny", "revision": "main"},
        {"name": "old", "model": "openai/whisper-base", "revision": None},
    ]
    assert "openai/whisper-tiny@main" in site.run("status", env={"COLUMNS": "200"}).stdout
    path = media.save(
        tmp_path / "b.flac", np.tile(np.append(media.speech(), media.silence(20)), 40), codec="flac"
    )
    job = site.fleet.transcribe(path, language="en")
    next(job.stream(120))
    job.cancel()
    site.fleet.evict(worker="new", hold=600)
    site.fleet.evict(worker="old", hold=0.1)
    job.retry()
    (warning,) = (each for each in job.result(250).warnings if each.code == "mixed_models")
    assert "openai/whisper-base@" in warning.message
    assert "openai/whisper-tiny@" in warning.message
