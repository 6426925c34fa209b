"""The fleet's level of the speaker cache, on a real Redis. Each instance of the cache stands for one worker."""

import hashlib
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from rig import media
from speechfleet.contract import FleetError
from speechfleet.contract.status import SpeakerCacheStatus
from speechfleet.host.settings_loader import load_settings
from speechfleet.store import keys
from speechfleet.store.jobs.spec import JobSpec
from speechfleet.store.voices.records import VoiceRecords
from speechfleet.store.voices.speaker_cache import KEEP_SECONDS, Derivation
from speechfleet.worker.device.speaker_cache.shared import FleetSpeakerCache
from speechfleet.worker.jobs.postponed import Postponed
from speechfleet.worker.jobs.voices import find_speaker


def find(speakers, name):
    return find_speaker(speakers._redis, name, JobSpec(task="", unit="", priority="normal"))


class Model:
    def __init__(self, name="m", meanwhile=lambda: None):
        self.name, self.meanwhile, self.extractions = name, meanwhile, 0

    def __call__(self, speakers, voice="ann"):
        return speakers.derive(find(speakers, voice), self.name, self.extract)["x"].tobytes()

    def extract(self, source):
        self.extractions += 1
        with source.open() as file:
            digest = hashlib.sha256(file.read()).digest()
        self.meanwhile()
        return {"x": np.frombuffer(digest, np.uint8)}


@pytest.fixture
def new_worker(site, sample):
    site.fleet.voices.add("Ann", sample)
    return lambda **settings: FleetSpeakerCache(load_settings(site.config, **settings), site.redis, "w")


@pytest.fixture
def other(tmp_path):
    return media.save(tmp_path / "other.wav", media.sentence(media.SECOND))


def digest(path):
    return hashlib.sha256(path.read_bytes()).digest()


def entries(site):
    return site.fleet.voices.list()[-1].derived


def stored(site):
    return sorted(path.name for path in (site.data / "storage").rglob("*") if path.is_file())


def test_one_extracts_and_the_others_read_even_when_it_outlasts_a_lease(
    site, new_worker, sample, monkeypatch
):
    for module in ("store.voices.speaker_cache", "worker.device.speaker_cache.shared"):
        monkeypatch.setattr(f"speechfleet.{module}.LEASE_SECONDS", 1)
    model, workers = Model(meanwhile=lambda: time.sleep(2)), [new_worker() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(model, workers)) == [digest(sample)] * 4
    assert (model(workers[0]), model.extractions) == (digest(sample), 1)
    assert workers[0].cache.status() == SpeakerCacheStatus(
        entries=1, bytes=32, budget=2**29, hits=1, misses=1
    )
    (entry,) = entries(site)
    assert (entry.generation, entry.bytes) == (1, Path(entry.url).stat().st_size)
    assert load_file(entry.url)["x"].tobytes() == digest(sample)
    assert site.redis.zscore(keys.UPLOADS, entry.url) == pytest.approx(entry.last_used + KEEP_SECONDS, abs=1)


def test_another_takes_over_an_expired_lease_and_the_late_result_is_dropped(site, new_worker, sample):
    began, thawed = threading.Event(), threading.Event()
    frozen, second = Model(meanwhile=lambda: (began.set(), thawed.wait())), Model()
    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(frozen, new_worker())
        began.wait()
        site.redis.delete(*site.redis.keys(keys.extraction("*", "m")))
        second(new_worker())
        before = entries(site)
        thawed.set()
        assert late.result() == digest(sample)
    assert (second.extractions, entries(site)[0].url) == (1, before[0].url)
    assert stored(site) == ["reference.wav", "speaker.safetensors"]


def test_lease_of_a_worker_that_died_expires(site, new_worker, sample):
    assert Derivation(site.redis, VoiceRecords(site.redis).get("ann"), "m").find_or_lease("dead") == "yours"
    (lease,) = site.redis.keys(keys.extraction("*", "m"))
    model = Model(meanwhile=lambda: holders.append(site.redis.get(lease)))
    holders = [site.redis.get(lease)]
    assert (model(new_worker()), len(set(holders))) == (digest(sample), 2)


def test_failed_extraction_frees_the_lease(site, new_worker):
    with pytest.raises(ZeroDivisionError):
        Model(meanwhile=lambda: 1 / 0)(new_worker())
    assert (site.redis.keys(keys.extraction("*", "m")), entries(site)) == ([], [])


@pytest.mark.parametrize(
    "harm", [lambda data: data[:-1] + b"?", lambda data: data[:9], lambda data: data * 2, None]
)
def test_damaged_file_is_extracted_again(site, new_worker, sample, harm):
    model = Model()
    model(new_worker())
    path = Path(entries(site)[0].url)
    if harm:
        path.write_bytes(harm(path.read_bytes()))
    else:
        path.unlink()
    assert [model(new_worker()), model(new_worker()), model.extractions] == [
        digest(sample),
        digest(sample),
        2,
    ]
    assert site.redis.zscore(keys.UPLOADS, str(path)) < time.time() + 1


def test_worker_with_a_stale_cache_never_uses_a_replaced_or_removed_voice(site, new_worker, sample, other):
    worker, model = new_worker(), Model()
    worker.drop_stale = lambda: None
    model(worker)
    site.fleet.voices.add("ANN", other)
    assert model(worker) == digest(other)
    site.fleet.voices.remove("ann")
    assert stored(site) == []
    with pytest.raises(FleetError, match="unknown_voice"):
        model(worker)
    site.redis.flushall()
    assert site.fleet.voices.add("ann", other).generation == 1
    assert model(worker) == digest(other)


def test_voice_that_is_removed_during_its_extraction_leaves_nothing(site, new_worker):
    worker = new_worker()
    Model(meanwhile=lambda: site.fleet.voices.remove("ann"))(worker)
    worker.drop_stale()
    assert (stored(site), site.redis.keys(keys.speakers("*")), worker.cache.status().entries) == ([], [], 0)


def test_part_whose_voice_was_replaced_before_its_first_use_begins_again(site, new_worker, other):
    speaker = find(worker := new_worker(), "ann")
    site.fleet.voices.add("ann", other)
    with pytest.raises(Postponed):
        worker.derive(speaker, "m", Model().extract)


def test_nothing_is_derived_from_a_damaged_reference(site, new_worker):
    (path,) = site.data.glob("storage/voices/*/*")
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(FleetError, match="The reference of Ann is damaged"):
        Model()(new_worker())
    assert entries(site) == []


def test_changed_model_has_its_own_entry(site, new_worker):
    worker, models = new_worker(), [Model("old"), Model("new")]
    for model in models:
        model(worker)
    assert ([each.extractions for each in models], [each.model for each in entries(site)]) == (
        [1, 1],
        ["new", "old"],
    )


def test_entry_larger_than_the_budget_is_used_but_not_kept(new_worker, sample):
    worker, model = new_worker(speaker_cache={"max_bytes": 31}), Model()
    assert [model(worker), model(worker), model.extractions] == [digest(sample), digest(sample), 1]
    assert (worker.cache.status().entries, worker.cache.status().misses) == (0, 2)


def test_redis_is_told_when_an_entry_leaves_a_workers_memory(site, new_worker):
    worker = new_worker(speaker_cache={"max_bytes": 40})
    site.redis.hset(keys.presence("w"), "pid", os.getpid())

    def holders():
        listed = site.redis.hgetall(*site.redis.keys(keys.speakers("*")))
        return {model: len(json.loads(entry)["holders"]) for model, entry in listed.items()}

    Model("first")(worker)
    assert holders() == {"first": 1}
    Model("second")(worker)
    worker.drop_stale()
    assert holders() == {"first": 0, "second": 1}
