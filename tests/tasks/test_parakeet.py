"""`asr-parakeet` through a fleet."""

import json

import numpy as np
import pytest
from websockets.sync.client import connect

from rig import media, until, words
from rig.site import UNITS, Site
from speechfleet.contract import JobFailed, JobRefused
from speechfleet.store import keys

UNIT = "asr-parakeet"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("parakeet"), tables=UNITS) as site:
        site.worker()
        yield site


@pytest.mark.slow
def test_command_transcribes_a_recording_of_several_parts_and_streams_it_in_order(served):
    once = np.concatenate([media.speech(), media.silence(29 - len(media.speech()) / media.RATE)])
    path = media.save(served.inputs / "talk.mp3", *[np.tile(once, 5)] * 2, codec="mp3", rate=44_100)
    ran = served.run("transcribe", path, "--unit", UNIT, "--format", "json")
    result = json.loads(ran.stdout)
    assert words(result["text"]) == words(media.TEXT) * 5
    assert result["language"] == "en"
    assert result["warnings"] == []
    assert [each["start"] for each in result["segments"][::2]] == pytest.approx(
        0.25 + 29 * np.arange(5), abs=0.4
    )
    job = served.fleet.job(served.fleet.jobs(unit=UNIT)[0].id)
    assert list(job.stream()) == job.result().segments


@pytest.mark.slow
def test_channels_and_speakers_are_told_apart(served, sample):
    first, second = media.sentence(media.FIRST), media.sentence(media.SECOND)
    sides = np.pad(first, (0, len(second))), np.pad(second, (len(first), 0))
    split = served.fleet.transcribe(
        media.save(served.inputs / "call.wav", *sides), unit=UNIT, split_channels=True
    )
    assert [(each.speaker, words(each.text)) for each in split.result(250).segments] == [
        ("CHANNEL_1", words(media.FIRST)),
        ("CHANNEL_2", words(media.SECOND)),
    ]
    result = served.fleet.transcribe(sample, unit=UNIT, diarize=True, num_speakers=1).result(250)
    assert words(result.text) == words(media.TEXT)
    assert {word.speaker for each in result.segments for word in each.words} == {"SPEAKER_00"}


@pytest.mark.slow
def test_gateway_lists_it_transcribes_and_takes_dictation(served, sample):
    served.gateway()
    assert served.http.get(f"/v1/models/{UNIT}").json()["tasks"] == ["speechfleet.transcribe"]
    served.fleet.transcribe(sample, unit=UNIT).result(250)
    form = {
        "data": {"model": UNIT, "response_format": "verbose_json"},
        "files": {"file": sample.read_bytes()},
    }
    reply = served.http.post("/v1/audio/transcriptions", **form).json()
    assert words(reply["text"]) == words(media.TEXT)
    assert reply["language"] == "english"
    assert served.http.post("/v1/audio/translations", **form).status_code == 400
    with connect(f"ws://127.0.0.1:{served.port}/v1/audio/stream?model={UNIT}") as socket:
        socket.send((media.sentence(media.FIRST) * 32_767).astype("<i2").tobytes())
        socket.send('{"type": "end"}')
        finals = [each["text"] for each in map(json.loads, socket) if each["type"] == "final"]
    assert words(" ".join(finals)) == words(media.FIRST)


@pytest.mark.parametrize(
    ("fields", "refusal"),
    [
        ({"translate": True}, "asr-parakeet can't translate. Use the unit asr."),
        ({"translate": True, "unit": "asr-large"}, "asr-large can't translate. Use the unit asr."),
        ({"language": "ja"}, "asr-parakeet doesn't know the language 'ja'. Use the unit asr."),
        (
            {"language": "zu"},
            "asr-parakeet doesn't know the language 'zu'. No unit of this fleet is known to.",
        ),
    ],
)
def test_what_it_cannot_do_is_refused_with_a_unit_that_can(served, sample, fields, refusal):
    with pytest.raises(JobRefused, match=refusal):
        served.fleet.transcribe(sample, **{"unit": UNIT} | fields)
    bare = served.producer().send_task(
        "speechfleet.transcribe", kwargs={"audio": "a", **fields}, queue=f"unit.{UNIT}"
    )
    until(bare.ready)
    with pytest.raises(JobFailed, match=refusal):
        served.fleet.job(bare.id).result()


def test_client_goes_by_the_published_tasks_of_a_kind_that_it_does_not_know(site, sample):
    described = {"kind": "novelty", "tasks": ["speechfleet.transcribe"], "more": 1}
    site.redis.hset(keys.UNIT_INFO, "novel", json.dumps(described))
    assert site.fleet.transcribe(sample, unit="novel", language="Zulu").state == "queued"
    with pytest.raises(JobRefused, match="novel is a novelty unit"):
        site.fleet.call("novel")
