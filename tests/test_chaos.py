"""Jobs on three workers, while workers, beat, producers and Redis are killed, frozen and terminated."""

import base64
import itertools
import json
import os
import random
import signal
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress

import numpy as np
import pytest

from rig import ROOT, media, until, words
from rig.site import SPEECHFLEET, UNITS, Site
from speechfleet.contract import FleetUnreachable
from speechfleet.store import keys

WORKERS, PRODUCERS = ("w1", "w2", "w3"), ("p1", "p2")
TABLES = f'{UNITS}[units.other]\nkind = "function"\nloader = "rig.loaders:load"\n'
SIGNALS = (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM)
COPIES = 12


def plan_jobs(count, chance, folder, sample):
    """Each job, with the words or the error code that it should end in."""
    (folder / "bad.wav").write_text("not audio")
    long = media.save(
        folder / "long.flac", np.tile(np.append(media.speech(), media.silence(9)), COPIES), codec="flac"
    )
    for number in range(count):
        key = str(number)
        job = {"key": key, "priority": chance.choice(("high", "normal", "normal", "low"))}
        job |= {
            "unit": chance.choice(("echo", "other")),
            "payload": {"unique": key, "sleep": chance.random() / 5},
        }
        if number % 250 == 20:
            job |= {"audio": str(long), "words": words(media.TEXT) * COPIES}
        elif number % 100 == 50:
            job |= {"audio": str(sample), "words": words(media.TEXT)}
        elif number % 250 == 70:
            job |= {"payload": {"die": 1}, "code": "crashed"}
        elif number % 20 == 1:
            job |= {"audio": str(folder / "bad.wav"), "code": "bad_audio"}
        elif number % 20 == 2:
            job |= {"payload": {"raise": key}, "code": "unit_failed"}
        yield job


class Troublemaker:
    """It deals its blows in shuffled rounds, so that even a short run meets each kind."""

    def __init__(self, site, chance):
        self.site, self.chance, self.dealt = site, chance, Counter()
        self.commands = {name: [SPEECHFLEET, "worker", "--name", name] for name in WORKERS}
        self.commands["beat"] = [SPEECHFLEET, "beat"]
        for name in PRODUCERS:
            self.commands[name] = [
                sys.executable,
                "-P",
                ROOT / "tests/rig/producer.py",
                f"{name}.json",
                f"{name}.ids",
            ]
        self.running = {name: self.start(name) for name in self.commands}
        self.thaw_at, self.hit, self.blows = {}, set(), []

    def start(self, name):
        return self.site.spawn(*self.commands[name], log=name, env={"SPEECHFLEET_THREADS": "1"})

    def strike(self):
        if not self.blows:
            groups = (WORKERS, WORKERS, PRODUCERS, ("beat",))
            self.blows = [*itertools.product(groups, SIGNALS), (("redis",), signal.SIGKILL)]
            self.chance.shuffle(self.blows)
        group, number = self.blows.pop()
        name, seconds = self.chance.choice(group), self.chance.uniform(0.5, 14)
        self.dealt[f"{name.rstrip('123')} {number.name}"] += 1
        if name == "redis":
            self.site.kill(self.site.server)
            time.sleep(seconds / 1.5)
            self.site.start_redis()
            return
        self.hit.add(name)
        self.signal(name, number)
        if number == signal.SIGSTOP:
            self.thaw_at[name] = time.monotonic() + seconds

    def signal(self, name, number):
        with suppress(ProcessLookupError):
            os.killpg(self.running[name].pid, number)

    def mend(self):
        for name, process in self.running.items():
            if self.thaw_at.get(name, float("inf")) < time.monotonic():
                del self.thaw_at[name]
                self.signal(name, signal.SIGCONT)
            if process.poll() is not None and (name not in PRODUCERS or process.returncode):
                # 3 is for one that found no Redis as it started.
                assert name in self.hit or process.returncode == 3, f"{name} ended by itself"
                self.hit.discard(name)
                self.running[name] = self.start(name)

    def is_sending(self):
        return any(self.running[name].poll() != 0 for name in PRODUCERS)


def callbacks(site):
    """For each job, the different things that its callbacks were told, and how many there were."""
    told, messages = defaultdict(set), list(map(json.loads, site.redis.lrange("celery", 0, -1)))
    for message in messages:
        (argument,), *_ = json.loads(base64.b64decode(message["body"]))
        told[message["headers"]["parent_id"]].add(json.dumps(argument, sort_keys=True))
    return told, len(messages)


def skip_to_end_of_retention(site, job_ids):
    for job_id in job_ids:
        for key in (keys.record, keys.log, keys.parts, keys.result):
            assert site.redis.ttl(key(job_id)) != -1, key(job_id)
            site.redis.delete(key(job_id))
    for key in site.redis.keys(keys.worker_leases("*")):
        assert site.redis.ttl(key) != -1
        site.redis.delete(key)
    for url, due in site.redis.zrange(keys.UPLOADS, 0, -1, withscores=True):
        if due > time.time() + 86_400:
            site.redis.zadd(keys.UPLOADS, {url: 1})


@pytest.mark.timeout(1800)
def test_every_accepted_job_ends_in_one_outcome_and_leaves_nothing(tmp_path, sample, pytestconfig):
    count, chance = pytestconfig.getoption("chaos_jobs"), random.Random(pytestconfig.getoption("chaos_seed"))
    plan = list(plan_jobs(count, chance, tmp_path, sample))
    for index, name in enumerate(PRODUCERS):
        (tmp_path / f"{name}.json").write_text(json.dumps(plan[index :: len(PRODUCERS)]))
    first_seen = {}
    with Site(tmp_path, tables=TABLES, durable=True) as site:
        trouble = Troublemaker(site, chance)

        def watch():
            trouble.mend()
            for state in ("succeeded", "failed"):
                with suppress(FleetUnreachable):
                    for job in site.fleet.jobs(state=state, limit=30):
                        first_seen.setdefault(job.id, (job.state, job.ended))
            time.sleep(0.3)

        until(lambda: len(site.fleet.status().workers) == len(WORKERS), 120)
        while trouble.is_sending() or trouble.blows:
            trouble.strike()
            for _ in range(chance.randint(1, 8)):
                watch()
        until(
            lambda: (
                watch()
                or not (
                    trouble.thaw_at
                    or trouble.is_sending()
                    or site.redis.exists(keys.index("open"), keys.LEASES, keys.SENT)
                )
            ),
            600,
        )

        ids = dict(line.split() for name in PRODUCERS for line in site.lines(f"{name}.ids"))
        assert sorted(ids.values()) == sorted(job.id for job in site.fleet.jobs(limit=count + 1))
        (told, sent), ends = callbacks(site), Counter()
        for planned in plan:
            job = site.fleet.job(ids[planned["key"]]).info()
            code, stored = job.error and job.error.code, json.loads(site.redis.get(keys.result(job.id)))
            ends[code or job.state] += 1
            assert first_seen.get(job.id, (job.state, job.ended)) == (job.state, job.ended)
            assert sum("ended" in entry for _, entry in site.redis.xrange(keys.log(job.id))) == 1
            assert told[job.id] == {json.dumps(job.id if code else job.result, sort_keys=True)}
            assert stored["status"] == ("FAILURE" if code else "SUCCESS")
            assert code == planned.get("code") or (code, job.tries) == ("crashed", 3)
            if not code:
                assert stored["result"] == job.result
                got = words(job.result["text"]) if "words" in planned else job.result["value"][0]
                assert got == planned.get("words", planned["key"])
            ends["tried again"] += job.tries > 1

        site.redis.delete("celery")
        skip_to_end_of_retention(site, ids.values())
        until(lambda: watch() or not site.leftovers(*ids.values()), 90)
        lasting = [key for key in site.redis.keys() if site.redis.ttl(key) == -1]  # noqa: SIM118
        assert [key for key in lasting if not key.startswith(("_kombu.binding", keys.BEAT))] == []
    print(f"\n{count} jobs: {dict(ends)}; {sent - count} callbacks came twice.\nBlows: {dict(trouble.dealt)}")
