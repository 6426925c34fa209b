"""Writes a sample of all that a release stores, for upgrade tests. Put that release's source and tests on the path:

    PYTHONPATH=RELEASE/build/src:RELEASE/tests python -P tests/rig/release_sample.py tests/store/samples/NAME.zip

NAME says which jobs it gets: see `FILLERS`. `release-1` is from commit 8f13183, and `release-2` from a3e5694.

The archive has Redis's keys, the batch's SQLite file as SQL, and all other files. FOLDER stands for their folder.
The script needs ffmpeg, to keep the recordings small.
"""

import json
import sqlite3
import subprocess
import sys
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np

from rig import media, talk, until
from rig.chat import SMOL, STORY
from rig.site import UNITS, Site
from rig.units import steady_voices
from speechfleet.client import Fleet

#: Retention is 100 years, so that no job in the sample has expired when a test opens it.
TABLES = f"""{UNITS}
    [units.llm]
    model = "{SMOL}"
    [retention]
    job_days = 36500
"""
BATCH = ("batch", "rows.jsonl", "--out", "out", "--unit", "echo")
COPIES = 12
BOOK = " ".join([media.FIRST, media.SECOND] * 20)
#: The gateway's named keys. A key's secret is the same as its name.
KEYS = {f"SPEECHFLEET_GATEWAY__KEYS__{name.upper()}__KEY": name for name in ("calls", "podcasts")}
#: How many half-minute copies make a long recording. Fewer might all be decoded before the worker is killed.
FEW_COPIES = 8
EMAIL = "My email is margaret at riverside dot org."
ECHO = {"task": "call", "unit": "echo"}
ONE_THREAD = {"SPEECHFLEET_THREADS": "1"}
BARE_ID = "bare-and-queued"


def tables():
    return f'{TABLES}\n[units.tts]\nmodel = "{steady_voices()}"'


def opus(site, name, samples):
    wav = media.save(site.inputs / f"{name}.wav", samples)
    path = wav.with_suffix(".opus")
    subprocess.run(["ffmpeg", "-v", "error", "-i", wav, "-b:a", "12k", path], check=True)
    return path


def senders(site):
    """For each unit, a function that sends a job: a short one for size 0, and a long one for size 1."""
    fleet = site.fleet
    long = np.concatenate([media.speech(), media.silence(20)] * COPIES)
    recordings = [opus(site, "short", media.speech()), opus(site, "long", long)]
    return {
        "asr": lambda size, **fields: fleet.transcribe(recordings[size], words=True, **fields),
        "align": lambda size, **fields: fleet.align(
            recordings[size], " ".join([media.TEXT] * (COPIES if size else 1)), **fields
        ),
        "diarize": lambda size, **fields: fleet.diarize(recordings[size], voices=["Ann"], **fields),
        "tts": lambda size, **fields: fleet.speak(BOOK if size else media.FIRST, format="opus", **fields),
        "llm": lambda size, **fields: fleet.generate(STORY, max_new_tokens=60 if size else 4, **fields),
    }


def fill_with_every_task(site):
    send = senders(site)
    site.fleet.voices.add("Ann", site.inputs / "short.opus")
    for unit in send:
        worker = site.worker(unit, "--units", unit)
        send[unit](0, metadata={"is": f"{unit} ended"}).result(200)
        job = send[unit](1, metadata={"is": f"{unit} half done"})
        until(lambda job=job: job.info().progress > 0, 200)
        site.kill(worker)
        assert job.state == "running"
        send[unit](0, metadata={"is": f"{unit} queued"})
    interrupt_batch(site)


def fill_with_keys_and_steps(site):
    """Each worker serves only some units, so a job that needs several stops at the first that has no worker."""
    site.gateway(env=KEYS)
    calls, podcasts = (site.closing(Fleet(gateway_url=site.base, api_key=key)) for key in KEYS.values())
    short = opus(site, "short", media.speech())
    podcasts.voices.add("Ann", short)

    def named(name):
        return {"metadata": {"is": name}}

    def interrupt(worker, job):
        until(lambda: job.info().progress > 0.3, 300)
        site.kill(worker)
        assert job.state == "running"

    def repeated(name, samples):
        return opus(site, name, np.tile(np.pad(samples, (0, 30 * media.RATE - len(samples))), FEW_COPIES))

    interrupt_batch(site)
    worker = site.worker("asr", "--units", "asr", env=ONE_THREAD)
    call = repeated("call", np.concatenate([media.sentence(media.FIRST), talk.line(talk.WOMAN, EMAIL)]))
    before_echo = calls.transcribe(short, then=[ECHO], **named("steps after a transcript"))
    until(lambda: before_echo.info().step == 1, 200)
    interrupt(worker, calls.transcribe(call, redact=["all"], language="en", **named("redacting half done")))

    worker = site.worker("others", "--units", "diarize,tts")
    wav = site.inputs / "dialogue.wav"
    talk.dialogue(wav)
    dialogue = opus(site, "talk", talk.read(wav))
    speakers = podcasts.transcribe(dialogue, voices=["Ann"], num_speakers=2, **named("speakers diarized"))
    spoken = calls.speak(
        media.FIRST, format="opus", then=[{"task": "transcribe"}], **named("steps after speech")
    )
    until(lambda: spoken.info().step == 1, 200)
    until(lambda: speakers.info().progress > 0 and speakers.state == "queued", 200)
    site.kill(worker)

    # No worker runs after this one, so its lease is left for the next release to recover.
    worker = site.worker("parakeet", "--units", "asr-parakeet", env=ONE_THREAD)
    podcasts.transcribe(short, unit="asr-parakeet", **named("parakeet ended")).result(300)
    long = repeated("long", media.speech())
    interrupt(
        worker, podcasts.transcribe(long, unit="asr-parakeet", words=True, **named("parakeet half done"))
    )

    calls.transcribe(short, priority="high", then=[ECHO], **named("steps queued"))
    calls.call("echo", 1, idempotency_key="once", **named("call queued"))
    podcasts.call("echo", 2, priority="low", **named("low call queued"))
    podcasts.call("echo", 3, **named("call cancelled")).cancel()
    site.producer().send_task("speechfleet.call", kwargs={"payload": 4}, queue="unit.echo", task_id=BARE_ID)


def interrupt_batch(site):
    rows = [{"payload": each, "output": f"row{at}"} for at, each in enumerate([1, {"until": "go"}, 3])]
    (site.folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    worker = site.worker("echo", "--units", "echo")
    batch = site.start(*BATCH, log="batch")
    until(
        lambda: (
            (site.folder / "out" / "row0.json").exists()
            and len(site.fleet.jobs(unit="echo", state="running")) == 1
        )
    )
    site.kill(batch)
    site.kill(worker)


def save(site, archive):
    redis = site.redis
    readers = {
        "string": redis.get,
        "hash": redis.hgetall,
        "stream": redis.xrange,
        "set": lambda key: sorted(redis.smembers(key)),
        "list": lambda key: redis.lrange(key, 0, -1),
        "zset": lambda key: redis.zrange(key, 0, -1, withscores=True),
    }
    # What expires within a minute, such as a worker's presence, would be gone by the time of an upgrade.
    kept = [key for key in sorted(redis.keys()) if not 0 <= redis.ttl(key) < 60]
    types = {key: redis.type(key) for key in kept}
    keys = {key: (kind, readers[kind](key)) for key, kind in types.items()}
    with closing(sqlite3.connect(site.folder / "out" / ".speechfleet-batch.sqlite")) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        statements = "\n".join([*database.iterdump(), f"PRAGMA user_version = {version};"])
    for name, text in (("redis.json", json.dumps(keys, indent=1)), ("batch.sql", statements)):
        # Lua's cjson writes a backslash before each slash, and json.dumps has doubled that backslash.
        for folder in (str(site.folder), str(site.folder).replace("/", "\\\\/")):
            text = text.replace(folder, "FOLDER")
        archive.writestr(name, text.replace(str(steady_voices()), "VOICES"))
    for path in (*site.data.glob("storage/**/*"), *site.folder.glob("out/[!.]*"), site.folder / "rows.jsonl"):
        if path.is_file():
            archive.write(path, path.relative_to(site.folder))


FILLERS = {"release-1": fill_with_every_task, "release-2": fill_with_keys_and_steps}

if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        Site(Path(folder), tables=tables()) as site,
        zipfile.ZipFile(sys.argv[1], "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        FILLERS[Path(sys.argv[1]).stem](site)
        save(site, archive)
