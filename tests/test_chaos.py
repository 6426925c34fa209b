"""Jobs on three workers are cancelled, retried and deleted, while every process is killed, frozen and terminated."""

import base64
import itertools
import json
import os
import random
import signal
import sys
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest
import redis

from rig import ROOT, media, until, words
from rig.chat import STORY, tiny_chat
from rig.kokoro import kokoro_voices
from rig.parakeet import tiny_parakeet
from rig.receiver import Receiver
from rig.site import SPEECHFLEET, UNITS, Site
from rig.units import Work, load, run, steady_voices, transcribe
from speechfleet.contract import FleetUnreachable, UnknownJob
from speechfleet.contract.requests import GenerateRequest
from speechfleet.store import keys

WORKERS, PRODUCERS = ("w1", "w2", "w3"), ("p1", "p2")
JOB_PROCESSES = {"w1": 2, "w2": 1}
SIGNALS = (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM)
COPIES = 12
CHANGES = {3: "cancel", 4: "retry", 5: "cancel and retry", 6: "delete"}
CELERY_STATES = {"succeeded": "SUCCESS", "failed": "FAILURE", "cancelled": "REVOKED"}


def tables_for(folder):
    (
        tiny_parakeet(folder / "parakeet", forced=True),
        tiny_chat(folder / "chat", template="{{ messages[0].content }}"),
    )
    return f"""{UNITS}
        [units.other]
        kind = "function"
        loader = "rig.loaders:load"
        [units.asr-parakeet]
        model = "{folder}/parakeet"
        [units.llm]
        model = "{folder}/chat"
        [units.tts]
        model = "{steady_voices()}"
        [units.tts-kokoro]
        voices_dir = "{kokoro_voices()}"
        [gateway]
        keys.team.key = "team"
        keys.posting.key = "posting"
    """


def plan_model_job(number, folder, sample, undisturbed):
    """For some numbers, a job for a model, with the words that its last step should give."""
    heard, spoken = {"audio": str(sample), "language": "en"}, {"text": "Good morning to you."}
    if number % 250 == 20:
        return "transcribe", heard | {"audio": str(folder / "long.flac")}, words(media.TEXT) * COPIES
    if number % 100 == 50:
        return (
            "transcribe",
            heard | ({"redact": "all", "diarize": True} if number % 200 == 150 else {}),
            words(media.TEXT),
        )
    if number % 100 == 10:
        return "transcribe", heard | {"unit": "asr-parakeet"}, undisturbed["parakeet"]
    if number % 100 == 30:
        voice = {"voice": "af_heart"} if number % 500 == 130 else {}
        return (
            "speak",
            spoken | voice | {"then": [{"task": "transcribe", "language": "en"}]},
            words(spoken["text"]),
        )
    if number % 100 in (87, 88, 89):
        return (
            "generate",
            {"messages": [{"role": "user", "content": STORY}], "max_new_tokens": 300},
            undisturbed["llm"],
        )
    return None


def plan_jobs(count, chance, folder, sample, webhook):
    """Each job, with the words or the error code that it should end in."""
    (folder / "bad.wav").write_text("not audio")
    media.save(
        folder / "long.flac", np.tile(np.append(media.speech(), media.silence(9)), COPIES), codec="flac"
    )
    answer = Work(GenerateRequest(prompt=STORY, max_new_tokens=300))
    undisturbed = {
        "parakeet": words(transcribe(load(folder / "parakeet", "parakeet"), sample).text),
        "llm": words(run(load(folder / "chat", "llm"), answer)[answer].text),
    }
    for number in range(count):
        key = str(number)
        call = {
            "unit": chance.choice(("echo", "other")),
            "payload": {"unique": key, "sleep": chance.random() / 5},
        }
        job = {"key": key, "task": "call", "fields": call, "is_teams": chance.random() < 0.2}
        job["priority"] = chance.choice(("high", "normal", "normal", "low"))
        if planned := plan_model_job(number, folder, sample, undisturbed):
            job |= dict(zip(("task", "fields", "words"), planned, strict=True))
        elif number % 250 == 70:
            job["code"], call["payload"] = "crashed", {"die": 1}
        elif number % 20 == 1:
            job |= {"task": "transcribe", "fields": {"audio": str(folder / "bad.wav")}, "code": "bad_audio"}
        elif number % 20 == 2:
            job["code"], call["payload"] = "unit_failed", {"raise": key}
        elif change := CHANGES.get(number % 10):
            job |= {"change": change, "after": chance.random() / 4}
            call["payload"] |= {"needs": f"mended-{key}"} if change == "retry" else {}
        if job["task"] == "call" and chance.random() < 0.2:
            call["then"] = [{"task": "call", "unit": "other"}]
        if job["task"] == "call" and chance.random() < (0.5 if "change" in job else 0.1):
            job["webhook"] = webhook
        yield job


def accepted(site):
    return dict(line.split() for name in PRODUCERS for line in site.lines(f"{name}.ids"))


def change_jobs(site, plan, stop):
    """Make each planned change as soon as it can be made. Returns the results that were stale after a retry."""
    waiting, due, stale = {job["key"]: job for job in plan if "change" in job}, {}, []
    while waiting and not stop.wait(0.01):
        for key, job_id in accepted(site).items():
            if (
                key in waiting
                and due.setdefault(key, time.monotonic() + waiting[key]["after"]) < time.monotonic()
            ):
                with suppress(FleetUnreachable, redis.RedisError):
                    if change_job(site, job_id, waiting[key], stale):
                        del waiting[key]
    return stale


def change_job(site, job_id, planned, stale):
    """Returns whether it is done. It may be repeated, since Redis may have gone before it answered."""
    change = planned["change"]
    if change == "delete":
        with suppress(UnknownJob):
            site.fleet.job(job_id).delete()
        return True
    job = site.fleet.job(job_id)
    if "cancel" in change:
        job.cancel()
    if "retry" in change and (state := job.state) != "succeeded":
        if state not in ("failed", "cancelled"):
            return False
        (site.folder / f"mended-{planned['key']}").write_text(planned["key"])
        job.retry()
        result, ended = (
            site.redis.pipeline().get(keys.result(job_id)).hget(keys.record(job_id), "ended").execute()
        )
        stale += [result] if result and not ended else []
    return True


def check_webhooks(receiver, planned, job):
    """Each end was told, and an event that came twice was the same."""
    events = {json.dumps(each) for each in receiver.events if each["data"]["id"] == job.id}
    ends = sorted((each["data"]["ended"], each["type"]) for each in map(json.loads, events))
    assert ends[-1] == (job.ended, f"job.{job.state}")
    earlier = {"retry": {"job.failed"}, "cancel and retry": {"job.cancelled"}}.get(
        planned.get("change"), set()
    )
    assert {kind for _, kind in ends[:-1]} <= earlier
    assert len(ends) == len(dict(ends)) >= 1 + (planned.get("change") == "retry")


class Troublemaker:
    """It deals its blows in shuffled rounds, so that even a short run meets each kind."""

    def __init__(self, site, chance):
        self.site, self.chance, self.dealt = site, chance, Counter()
        self.commands = {name: [SPEECHFLEET, "worker", "--name", name] for name in WORKERS}
        self.commands |= {name: [SPEECHFLEET, name] for name in ("beat", "gateway")}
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
        env = {"SPEECHFLEET_THREADS": "1", "SPEECHFLEET_JOB_PROCESSES": str(JOB_PROCESSES.get(name, 0))}
        return self.site.spawn(*self.commands[name], log=name, env=env)

    def strike(self):
        if not self.blows:
            groups = (WORKERS, WORKERS, PRODUCERS, ("beat", "gateway"))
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

    def kill_job_process(self):
        """One that has got as far as taking jobs, if there is any."""
        for process in self.site.processes():
            with suppress(psutil.Error):
                if "speechfleet.worker.jobs.process" in process.cmdline() and process.num_threads() > 6:
                    process.kill()
                    self.dealt["job process SIGKILL"] += 1
                    return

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
        for key in (keys.record, keys.log, keys.parts, keys.result, keys.attempt):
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
    receiver, stop = Receiver(), threading.Event()
    tables = tables_for(tmp_path)
    plan = list(plan_jobs(count, chance, tmp_path, sample, receiver.url))
    for index, name in enumerate(PRODUCERS):
        (tmp_path / f"{name}.json").write_text(json.dumps(plan[index :: len(PRODUCERS)]))
    first_seen = {}
    with (
        Site(tmp_path, tables=tables, durable=True) as site,
        ThreadPoolExecutor() as pool,
        ExitStack() as stack,
    ):
        stack.callback(stop.set)
        site.env |= site.closing(receiver).env
        changes = pool.submit(change_jobs, site, plan, stop)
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
            trouble.kill_job_process()
            for _ in range(chance.randint(1, 8)):
                watch()
        until(
            lambda: (
                watch()
                or not (
                    trouble.thaw_at
                    or trouble.is_sending()
                    or not changes.done()
                    or site.redis.exists(
                        keys.index("open"),
                        keys.LEASES,
                        keys.SENT,
                        keys.UNPUBLISHED,
                        keys.WEBHOOKS,
                        keys.OUTBOX,
                    )
                )
            ),
            600,
        )

        ids, (told, sent), ends = accepted(site), callbacks(site), Counter()
        kept = [job for job in plan if job.get("change") != "delete"]
        assert sorted(ids[job["key"]] for job in kept) == sorted(
            job.id for job in site.fleet.jobs(limit=count)
        )
        assert changes.result() == []
        for planned in plan:
            job_id, change = ids[planned["key"]], planned.get("change", "")
            if change == "delete":
                ends["deleted"] += 1
                assert len(set(receiver.types(job_id))) == ("webhook" in planned)
                assert not site.redis.exists(keys.record(job_id), keys.result(job_id))
                continue
            job, stored = site.fleet.job(job_id).info(), json.loads(site.redis.get(keys.result(job_id)))
            code, last = job.error and job.error.code, json.dumps(job.result or job_id, sort_keys=True)
            ends[code or job.state] += 1
            assert job.owner == (
                "posting" if "webhook" in planned else "team" if planned["is_teams"] else None
            )
            ends["tried again"] += job.tries > 1
            assert stored["status"] == CELERY_STATES[job.state]
            assert (
                code == planned.get("code")
                or (code, job.tries) == ("crashed", 3)
                or (code, change) == ("cancelled", "cancel")
            )
            if not code:
                assert stored["result"] == job.result
                steps = job.result.get("then", [])
                value = words([job.result, *steps][-1]["text"]) if "words" in planned else job.result["value"]
                assert len(steps) == len(planned["fields"].get("then", ()))
                assert planned.get("words", planned["key"]) in (value, value[0])
            if "retry" not in change:
                assert first_seen.get(job.id, (job.state, job.ended)) == (job.state, job.ended)
                assert sum("ended" in entry for _, entry in site.redis.xrange(keys.log(job.id))) == 1
            if "webhook" in planned:
                check_webhooks(receiver, planned, job)
            elif code == "cancelled" or planned["is_teams"]:
                assert not told[job_id]
            else:
                assert {last} <= told[job_id] <= {last, json.dumps(job_id) if change == "retry" else last}
        site.redis.delete("celery")
        skip_to_end_of_retention(site, ids.values())
        until(lambda: watch() or not site.leftovers(*ids.values()), 90)
        lasting = [key for key in site.redis.keys() if site.redis.ttl(key) == -1]  # noqa: SIM118
        assert [key for key in lasting if not key.startswith(("_kombu.binding", keys.BEAT))] == []
    repeated = sent - sum(map(len, told.values()))
    print(f"\n{count} jobs: {dict(ends)}; {repeated} callbacks came twice.\nBlows: {dict(trouble.dealt)}")
