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

WORKERS = ("w1", "w2", "w3")
PRODUCERS = ("p1", "p2")
JOB_PROCESSES = {"w1": 2, "w2": 1}
SIGNALS = (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM)
#: How many times the long recording repeats its sentences.
COPIES = 12
#: What is done to a job after it is accepted, by the last digit of its number.
CHANGES = {3: "cancel", 4: "retry", 5: "cancel and retry", 6: "delete"}
CELERY_STATES = {"succeeded": "SUCCESS", "failed": "FAILURE", "cancelled": "REVOKED"}


def tables_for(folder):
    tiny_parakeet(folder / "parakeet", forced=True)
    tiny_chat(folder / "chat", template="{{ messages[0].content }}")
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


def plan_model_job(number, folder, sample, expected):
    """For some numbers, a job for a model, with the words that its last step should give."""
    recording = {"audio": str(sample), "language": "en"}
    speech = {"text": "Good morning to you."}
    if number % 250 == 20:
        return "transcribe", recording | {"audio": str(folder / "long.flac")}, words(media.TEXT) * COPIES
    if number % 100 == 50:
        return (
            "transcribe",
            recording | ({"redact": "all", "diarize": True} if number % 200 == 150 else {}),
            words(media.TEXT),
        )
    if number % 100 == 10:
        return "transcribe", recording | {"unit": "asr-parakeet"}, expected["parakeet"]
    if number % 100 == 30:
        voice = {"voice": "af_heart"} if number % 500 == 130 else {}
        return (
            "speak",
            speech | voice | {"then": [{"task": "transcribe", "language": "en"}]},
            words(speech["text"]),
        )
    if number % 100 in (87, 88, 89):
        return (
            "generate",
            {"messages": [{"role": "user", "content": STORY}], "max_new_tokens": 300},
            expected["llm"],
        )
    return None


def plan_jobs(count, rng, folder, sample, webhook):
    """Yield the jobs to send, each with the words or the error code that it should end in."""
    (folder / "bad.wav").write_text("not audio")
    media.save(
        folder / "long.flac", np.tile(np.append(media.speech(), media.silence(9)), COPIES), codec="flac"
    )
    answer = Work(GenerateRequest(prompt=STORY, max_new_tokens=300))
    expected = {
        "parakeet": words(transcribe(load(folder / "parakeet", "parakeet"), sample).text),
        "llm": words(run(load(folder / "chat", "llm"), answer)[answer].text),
    }
    for number in range(count):
        key = str(number)
        call = {
            "unit": rng.choice(("echo", "other")),
            "payload": {"unique": key, "sleep": rng.random() / 5},
        }
        job = {"key": key, "task": "call", "fields": call, "by_team": rng.random() < 0.2}
        job["priority"] = rng.choice(("high", "normal", "normal", "low"))
        if planned := plan_model_job(number, folder, sample, expected):
            job |= dict(zip(("task", "fields", "words"), planned, strict=True))
        elif number % 250 == 70:
            job["code"], call["payload"] = "crashed", {"die": 1}
        elif number % 20 == 1:
            job |= {"task": "transcribe", "fields": {"audio": str(folder / "bad.wav")}, "code": "bad_audio"}
        elif number % 20 == 2:
            job["code"], call["payload"] = "unit_failed", {"raise": key}
        elif change := CHANGES.get(number % 10):
            job |= {"change": change, "after": rng.random() / 4}
            if change == "retry":
                call["payload"]["needs"] = f"fixed-{key}"
        if job["task"] == "call" and rng.random() < 0.2:
            call["then"] = [{"task": "call", "unit": "other"}]
        if job["task"] == "call" and rng.random() < (0.5 if "change" in job else 0.1):
            job["webhook"] = webhook
        yield job


def accepted(site):
    return dict(line.split() for name in PRODUCERS for line in site.lines(f"{name}.ids"))


def change_jobs(site, plan, stop):
    """Make each planned change as soon as it can be made. Returns the results that were stale after a retry."""
    waiting = {job["key"]: job for job in plan if "change" in job}
    due, stale = {}, []
    while waiting and not stop.wait(0.01):
        for key, job_id in accepted(site).items():
            if key not in waiting:
                continue
            due.setdefault(key, time.monotonic() + waiting[key]["after"])
            if due[key] < time.monotonic():
                with suppress(FleetUnreachable, redis.RedisError):
                    if change_job(site, job_id, waiting[key], stale):
                        del waiting[key]
    return stale


def change_job(site, job_id, planned, stale):
    """Try the planned change, and return whether it is done. It is safe to repeat after Redis was killed."""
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
        (site.folder / f"fixed-{planned['key']}").write_text(planned["key"])
        job.retry()
        result, ended = (
            site.redis.pipeline().get(keys.result(job_id)).hget(keys.record(job_id), "ended").execute()
        )
        if result and not ended:
            stale.append(result)
    return True


def check_webhooks(receiver, planned, job):
    """Check that each of the job's ends had a webhook event, and that repeated events were identical."""
    events = {json.dumps(each) for each in receiver.events if each["data"]["id"] == job.id}
    ends = sorted((each["data"]["ended"], each["type"]) for each in map(json.loads, events))
    assert ends[-1] == (job.ended, f"job.{job.state}")
    earlier = {"retry": {"job.failed"}, "cancel and retry": {"job.cancelled"}}.get(
        planned.get("change"), set()
    )
    assert {kind for _, kind in ends[:-1]} <= earlier
    assert len(ends) == len(dict(ends)) >= 1 + (planned.get("change") == "retry")


class FaultInjector:
    """Runs the fleet's processes and signals them. Faults come in shuffled rounds, so a short run meets each kind."""

    def __init__(self, site, rng):
        self.site, self.rng = site, rng
        self.counts = Counter()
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
        #: When each stopped process gets its SIGCONT.
        self.resume_at = {}
        self.signalled = set()
        #: The faults that are left in this round.
        self.pending = []

    def start(self, name):
        env = {"SPEECHFLEET_THREADS": "1", "SPEECHFLEET_JOB_PROCESSES": str(JOB_PROCESSES.get(name, 0))}
        return self.site.spawn(*self.commands[name], log=name, env=env)

    def inject(self):
        if not self.pending:
            groups = (WORKERS, WORKERS, PRODUCERS, ("beat", "gateway"))
            self.pending = [*itertools.product(groups, SIGNALS), (("redis",), signal.SIGKILL)]
            self.rng.shuffle(self.pending)
        group, number = self.pending.pop()
        name = self.rng.choice(group)
        seconds = self.rng.uniform(0.5, 14)
        self.counts[f"{name.rstrip('123')} {number.name}"] += 1
        if name == "redis":
            self.site.kill(self.site.server)
            time.sleep(seconds / 1.5)
            self.site.start_redis()
            return
        self.signalled.add(name)
        self.signal(name, number)
        if number == signal.SIGSTOP:
            self.resume_at[name] = time.monotonic() + seconds

    def signal(self, name, number):
        with suppress(ProcessLookupError):
            os.killpg(self.running[name].pid, number)

    def kill_job_process(self):
        """Kill one job process, if any has enough threads to show that it is taking jobs."""
        for process in self.site.processes():
            with suppress(psutil.Error):
                if "speechfleet.worker.jobs.process" in process.cmdline() and process.num_threads() > 6:
                    process.kill()
                    self.counts["job process SIGKILL"] += 1
                    return

    def restore(self):
        """Resume the stopped processes that are due, and restart those that have ended."""
        for name, process in self.running.items():
            if self.resume_at.get(name, float("inf")) < time.monotonic():
                del self.resume_at[name]
                self.signal(name, signal.SIGCONT)
            if process.poll() is not None and (name not in PRODUCERS or process.returncode):
                # A process that finds no Redis as it starts exits with status 3.
                assert name in self.signalled or process.returncode == 3, f"{name} ended by itself"
                self.signalled.discard(name)
                self.running[name] = self.start(name)

    def is_sending(self):
        return any(self.running[name].poll() != 0 for name in PRODUCERS)


def callbacks(site):
    """The distinct arguments of each job's callbacks, and the number of callbacks in all."""
    messages = list(map(json.loads, site.redis.lrange("celery", 0, -1)))
    arguments = defaultdict(set)
    for message in messages:
        (argument,), *_ = json.loads(base64.b64decode(message["body"]))
        arguments[message["headers"]["parent_id"]].add(json.dumps(argument, sort_keys=True))
    return arguments, len(messages)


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
    count = pytestconfig.getoption("chaos_jobs")
    rng = random.Random(pytestconfig.getoption("chaos_seed"))
    receiver = Receiver()
    stop = threading.Event()
    tables = tables_for(tmp_path)
    plan = list(plan_jobs(count, rng, tmp_path, sample, receiver.url))
    for index, name in enumerate(PRODUCERS):
        (tmp_path / f"{name}.json").write_text(json.dumps(plan[index :: len(PRODUCERS)]))
    first_seen = {}
    with (
        Site(tmp_path, tables=tables, durable=True) as site,
        ThreadPoolExecutor() as pool,
        ExitStack() as stack,
    ):
        stack.callback(stop.set)
        site.env |= {
            name.replace("GATEWAY__", "GATEWAY__KEYS__POSTING__"): value
            for name, value in site.closing(receiver).env.items()
        }
        changes = pool.submit(change_jobs, site, plan, stop)
        faults = FaultInjector(site, rng)

        def watch():
            faults.restore()
            for state in ("succeeded", "failed"):
                with suppress(FleetUnreachable):
                    for job in site.fleet.jobs(state=state, limit=30):
                        first_seen.setdefault(job.id, (job.state, job.ended))
            time.sleep(0.3)

        def has_settled():
            watch()
            if faults.resume_at or faults.is_sending() or not changes.done():
                return False
            unfinished = (
                keys.index("open"),
                keys.LEASES,
                keys.SENT,
                keys.UNPUBLISHED,
                keys.WEBHOOKS,
                keys.OUTBOX,
                keys.RECEIVERS,
            )
            return not site.redis.exists(*unfinished)

        def has_left_nothing():
            watch()
            return not site.leftovers(*ids.values())

        until(lambda: len(site.fleet.status().workers) == len(WORKERS), 120)
        while faults.is_sending() or faults.pending:
            faults.inject()
            faults.kill_job_process()
            for _ in range(rng.randint(1, 8)):
                watch()
        until(has_settled, 600)

        ids = accepted(site)
        arguments, sent = callbacks(site)
        ends = Counter()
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
            job = site.fleet.job(job_id).info()
            stored = json.loads(site.redis.get(keys.result(job_id)))
            code = job.error.code if job.error else None
            last = json.dumps(job.result or job_id, sort_keys=True)
            ends[code or job.state] += 1
            if "webhook" in planned:
                assert job.owner == "posting"
            else:
                assert job.owner == ("team" if planned["by_team"] else None)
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
            elif code == "cancelled" or planned["by_team"]:
                assert not arguments[job_id]
            else:
                assert (
                    {last} <= arguments[job_id] <= {last, json.dumps(job_id) if change == "retry" else last}
                )
        site.redis.delete("celery")
        skip_to_end_of_retention(site, ids.values())
        until(has_left_nothing, 90)
        lasting = [key for key in site.redis.keys() if site.redis.ttl(key) == -1]  # noqa: SIM118
        assert [key for key in lasting if not key.startswith(("_kombu.binding", keys.BEAT))] == []
    repeated = sent - sum(map(len, arguments.values()))
    print(f"\n{count} jobs: {dict(ends)}; {repeated} callbacks came twice.\nFaults: {dict(faults.counts)}")
