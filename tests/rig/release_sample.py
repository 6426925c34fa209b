"""Has a release write a sample of all that it stores. Run it with that release's source and its tests on the path:

    PYTHONPATH=RELEASE/build/src:RELEASE/tests python -P tests/rig/release_sample.py tests/store/samples/NAME.zip

The archive has Redis's keys, the batch's SQLite file as SQL, and all other files. FOLDER stands for their folder.
It needs ffmpeg, which keeps the recordings small.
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

from rig import media, until
from rig.chat import SMOL, STORY
from rig.site import UNITS, Site
from rig.units import steady_voices

#: Nothing in the sample may come due for deletion, however late it is opened.
TABLES = f"""{UNITS}
    [units.llm]
    model = "{SMOL}"
    [retention]
    job_days = 36500
"""
BATCH = ("batch", "rows.jsonl", "--out", "out", "--unit", "echo")
COPIES = 12
BOOK = " ".join([media.FIRST, media.SECOND] * 20)


def tables():
    return f'{TABLES}\n[units.tts]\nmodel = "{steady_voices()}"'


def senders(site):
    """For each unit, what sends a short job and a long one."""
    fleet, long = site.fleet, np.concatenate([media.speech(), media.silence(20)] * COPIES)
    sounds = [site.inputs / "short.opus", site.inputs / "long.opus"]
    for path, sound in zip(sounds, (media.speech(), long), strict=True):
        wav = media.save(path.with_suffix(".wav"), sound)
        subprocess.run(["ffmpeg", "-v", "error", "-i", wav, "-b:a", "12k", path], check=True)
    return {
        "asr": lambda size, **given: fleet.transcribe(sounds[size], words=True, **given),
        "align": lambda size, **given: fleet.align(
            sounds[size], " ".join([media.TEXT] * (COPIES if size else 1)), **given
        ),
        "diarize": lambda size, **given: fleet.diarize(sounds[size], voices=["Ann"], **given),
        "tts": lambda size, **given: fleet.speak(BOOK if size else media.FIRST, format="opus", **given),
        "llm": lambda size, **given: fleet.generate(STORY, max_new_tokens=60 if size else 4, **given),
    }


def fill(site):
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
    rows = [{"payload": each, "output": f"row{at}"} for at, each in enumerate([1, {"until": "go"}, 3])]
    (site.folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    worker, batch = site.worker("echo", "--units", "echo"), site.start(*BATCH, log="batch")
    until(
        lambda: (
            (site.folder / "out" / "row0.json").exists()
            and len(site.fleet.jobs(unit="echo", state="running")) == 1
        )
    )
    site.kill(batch), site.kill(worker)


def save(site, archive):
    redis = site.redis
    readers = {
        "string": redis.get,
        "hash": redis.hgetall,
        "stream": redis.xrange,
        "set": lambda key: sorted(redis.smembers(key)),
    }
    readers |= {
        "list": lambda key: redis.lrange(key, 0, -1),
        "zset": lambda key: redis.zrange(key, 0, -1, withscores=True),
    }
    # What expires within a minute, such as a worker's presence, would be gone by the time of an upgrade.
    kept = [key for key in sorted(redis.keys()) if not 0 <= redis.ttl(key) < 60]
    keys = {key: (kind := redis.type(key), readers[kind](key)) for key in kept}
    with closing(sqlite3.connect(site.folder / "out" / ".speechfleet-batch.sqlite")) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        statements = "\n".join([*database.iterdump(), f"PRAGMA user_version = {version};"])
    for name, text in (("redis.json", json.dumps(keys, indent=1)), ("batch.sql", statements)):
        # Lua's JSON escapes each slash, and here that is quoted again.
        for folder in (str(site.folder), str(site.folder).replace("/", "\\\\/")):
            text = text.replace(folder, "FOLDER")
        archive.writestr(name, text.replace(str(steady_voices()), "VOICES"))
    for path in (*site.data.glob("storage/**/*"), *site.folder.glob("out/[!.]*"), site.folder / "rows.jsonl"):
        if path.is_file():
            archive.write(path, path.relative_to(site.folder))


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        Site(Path(folder), tables=tables()) as site,
        zipfile.ZipFile(sys.argv[1], "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        fill(site)
        save(site, archive)
