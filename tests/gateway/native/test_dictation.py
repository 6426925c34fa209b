"""Dictation over a WebSocket."""

import json
import subprocess
import sys

from websockets.sync.client import connect

from rig import ROOT, media, until, words
from speechfleet.store import keys
from speechfleet.store.jobs.records import Records

TEXT = words(media.TEXT)


def pcm(samples):
    return (samples * 32_767).astype("<i2").tobytes()


def test_dictation_gives_partial_then_final_text_and_holds_its_unit(front):
    audio, url = pcm(media.speech()), f"ws://127.0.0.1:{front.port}/v1/audio/stream?api_key=right-key"
    with connect(f"{url}&language=en") as talk:
        talk.send(audio[:64_001])
        partial = json.loads(talk.recv(60))
        assert partial["type"] == "partial"
        assert words(partial["text"])[0] == TEXT[0]
        assert front.fleet.status().holds == ["asr"]
        talk.send(b"")
        talk.send(audio[64_001:])
        talk.send('{"type": "end"}')
        *messages, done = map(json.loads, talk)
    finals = [each for each in messages if each["type"] == "final"]
    assert words(" ".join(each["text"] for each in finals))[-6:] == TEXT[-6:]
    assert done == {"type": "done"}
    until(lambda: not front.fleet.status().holds)
    for wrong in ("model=asx", "model=tts", "sample_rate=1", "language=Klingon"):
        with connect(f"{url}&{wrong}") as talk:
            assert json.loads(talk.recv(10))["type"] == "error"


def test_sessions_share_one_hold_which_lasts_until_the_last_has_ended(front):
    def finish(talk):
        talk.send('{"type": "end"}')
        assert json.loads(talk.recv(30)) == {"type": "done"}

    until(lambda: not front.fleet.status().holds)
    url = f"ws://127.0.0.1:{front.port}/v1/audio/stream?api_key=right-key"
    with connect(url) as first:
        until(lambda: front.fleet.status().holds)
        with connect(url) as second:
            second.send(pcm(media.speech()))
            second.recv(60)
            assert front.redis.zcard(keys.HOLDS) == 1
            finish(first)
            assert front.fleet.status().holds == ["asr"]
    until(lambda: not front.fleet.status().holds)


def test_utterance_is_urgent_has_the_querys_fields_and_leaves_no_record(front):
    with connect(
        f"ws://127.0.0.1:{front.port}/v1/audio/stream?api_key=right-key&model=idle&keywords=a&keywords=b"
    ) as talk:
        talk.send(pcm(media.speech()))
        (job, *_) = until(lambda: front.fleet.jobs(unit="idle", state="queued"))
        assert job.priority == "high"
        assert Records(front.redis).get(job.id).spec.fields["keywords"] == ["a", "b"]
    until(lambda: not front.redis.exists(keys.record(job.id)))


def test_dictation_example_prints_what_is_said(front, sample):
    command = [
        sys.executable,
        ROOT / "examples/dictate.py",
        "--url",
        f"ws://127.0.0.1:{front.port}/v1/audio/stream",
    ]
    printed = subprocess.check_output(
        command, input=pcm(media.speech()), env=front.env | {"API_KEY": "right-key"}
    )
    assert words(printed.decode()) == TEXT
