"""`redact` through a fleet: nothing that it takes out is kept or sent anywhere."""

import json
import re
import wave
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from rig import media, talk, until, words
from rig.receiver import Receiver
from rig.site import UNITS, Site
from speechfleet.contract import JobFailed, JobRefused
from speechfleet.store import keys

BEFORE, AFTER = "Good morning, my card number is", "The price was $45.50 in 1998, and we open at 9:30."
GROUPS = ["four five three nine,", "one four eight eight,", "zero three four three,", "six four six seven."]
EMAIL = "My email is margaret at riverside dot org."
#: The ways that a model may write the secrets. Ids and ciphertext have digits too, so a bare group of 4 isn't enough.
SECRETS = re.compile(
    rb"(?i)4539[ ,-]{0,2}1488|0343[ ,-]{0,2}6467|4[ ,-]+5[ ,-]+3[ ,-]+9|6[ ,-]+4[ ,-]+6[ ,-]+7"
    rb'|" ?(4539|1488|0343|6467)\W|five,? three|four,? six|margaret|riverside|thompson|maple'
)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    tables = f"{UNITS}[residency]\nmax_units = 0"
    with (
        Site(tmp_path_factory.mktemp("redacting"), tables=tables, durable=True) as site,
        closing(Receiver()) as site.receiver,
    ):
        site.worker()
        site.gateway(env=site.receiver.env)
        yield site


@pytest.fixture(scope="module")
def call(site):
    """A call whose card number begins before the seam at one minute, and ends after it."""
    lines = [talk.line(talk.WOMAN, each) for each in (BEFORE, *GROUPS, AFTER, EMAIL)]
    samples = np.concatenate([np.append(line, media.silence(1.2)) for line in lines])
    return media.save(
        site.inputs / "call.wav", np.concatenate([media.silence(53), samples, media.silence(30)])
    )


def all_written_bytes(site):
    """Every byte that the fleet has written or sent."""
    files = [
        *site.folder.glob("appendonly*/*"),
        *site.folder.glob("*.log"),
        *(site.data / "storage").rglob("*"),
    ]
    assert any("appendonly" in str(path) for path in files)
    written = [path.read_bytes() for path in files if path.is_file()]
    return b"\n".join([*written, *(body for body, _ in site.receiver.requests)])


def check(result):
    assert re.findall(r"\[\w+]", result["text"]) == ["[CARD]", "[EMAIL]"]
    assert re.search(r"(45|forty.five)\D+(50|fifty).*(1998|ninety.eight)", result["text"])
    (card,) = (word for each in result["segments"] for word in each["words"] if "[CARD]" in word["word"])
    assert 54.5 < card["start"] < 57 < 62 < card["end"] < 68
    assert not SECRETS.search(json.dumps(result).encode())


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["asr", "asr-parakeet"])
def test_number_across_a_seam_reaches_no_store_stream_webhook_or_step(site, call, unit):
    step = {"task": "call", "unit": "echo"}
    form = {
        "unit": unit,
        "redact": "card,email",
        "words": "true",
        "language": "en",
        "then": json.dumps([step]),
    }
    sent = site.http.post(
        "/v1/jobs", data=form | {"webhook": site.receiver.url}, files={"file": call.read_bytes()}
    )
    job = site.fleet.job(sent.raise_for_status().json()["id"])
    streamed = list(job.stream(250))
    result = job.result()
    check(result.model_dump())
    check(result.then[0].value)
    assert streamed == result.segments
    until(lambda: site.receiver.types(job.id) == ["job.succeeded"])
    until(lambda: not list((site.data / "storage").rglob("*.wav")))
    assert b"[CARD]" in all_written_bytes(site)
    assert SECRETS.findall(all_written_bytes(site)) == []


@pytest.mark.slow
def test_worker_that_takes_over_reads_what_the_dead_one_had_encrypted(tmp_path, call):
    long = media.save(tmp_path / "long.wav", np.tile(talk.read(call)[-60 * media.RATE :], 5))
    with Site(tmp_path, durable=True) as site, closing(Receiver()) as site.receiver:
        first = site.worker(env={"SPEECHFLEET_THREADS": "1"})
        job = site.fleet.transcribe(long, redact=["all"], language="en")
        until(lambda: site.redis.hexists(keys.parts(job.id), "0"), 120)
        site.kill(first)
        site.worker("w2")
        assert re.findall(r"\[\w+]", job.result(200).text) == ["[CARD]", "[EMAIL]"] * 5
        assert SECRETS.findall(all_written_bytes(site)) == []


def test_bare_celery_the_commands_and_openais_route_redact(site, tmp_path):
    path = media.save(site.inputs / "short.wav", talk.line(talk.WOMAN, EMAIL))
    fields = {"audio": str(path), "redact": ["email"]}
    bare = site.producer().send_task("speechfleet.transcribe", kwargs=fields, queue="unit.asr")
    until(bare.ready, 120)
    post = {"data": {"redact[]": ["email", "card"], "stream": "true"}, "files": {"file": path.read_bytes()}}
    events = site.http.post("/v1/audio/transcriptions", **post).text
    (tmp_path / "list.csv").write_text(f"audio,redact\n{path},card; email")
    site.fleet.batch("list.csv", "out")
    texts = [
        bare.result["text"],
        site.run("transcribe", path, "--redact", "all").stdout,
        json.loads(re.findall(r"data: (\{.*)", events)[-1])["text"],
        (tmp_path / "out/short.txt").read_text(),
    ]
    assert [words(each) for each in texts] == [["my", "email", "is", "email"]] * 4
    assert SECRETS.findall(all_written_bytes(site) + events.encode()) == []


@pytest.fixture(scope="module")
def personal_call(site):
    """A stereo call, with the agent on the left."""
    script = [
        (0, "Good morning, who is calling?"),
        (1, "My name is Margaret Thompson and I live at 42 Maple Street, Springfield."),
        (0, "Thank you Margaret, the parcel will come tomorrow."),
        (1, f"{BEFORE} {' '.join(GROUPS)} Please send a receipt."),
    ]
    turns = []
    for channel, text in script:
        samples = np.append(talk.line([talk.MAN, talk.WOMAN][channel], text), media.silence(0.6))
        turns.append(np.outer(np.eye(2, dtype=np.float32)[channel], samples))
    return media.save(site.inputs / "personal.wav", *np.concatenate(turns, axis=1))


def header(path):
    with wave.open(str(path)) as file:
        return file.getnchannels(), file.getframerate(), file.getnframes()


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"redact_audio": "beep", "diarize": True, "then": [{"task": "call", "unit": "echo"}]},
        {"redact_audio": "silence", "split_channels": True, "unit": "asr-parakeet"},
    ],
)
def test_personal_data_is_in_neither_the_text_nor_the_sound(site, personal_call, tmp_path, fields):
    job = site.fleet.transcribe(personal_call, redact="all", language="en", metadata={"call": 7}, **fields)
    copy = tmp_path / "copy.wav"
    result = job.save(copy, 200)
    assert re.findall(r"\[\w+]", result.text) == ["[NAME]", "[ADDRESS]", "[NAME]", "[CARD]"]
    assert result.metadata == {"call": 7}
    assert header(copy) == header(personal_call)
    assert not re.search(r'audio_seconds_total{unit="pii"} [1-9]', site.http.get("/metrics").text)
    until(lambda: site.redis.hget(keys.record(job.id), "published"))
    assert site.http.get(f"/v1/jobs/{job.id}/audio").content == copy.read_bytes()

    heard = site.fleet.transcribe(copy, unit="asr-parakeet").result(120).text
    assert not re.search(r"(?i)marg|thom|forty|maple|street|spring|field|\d|four|nine|eight|six|seven", heard)
    assert re.search(r"(?i)name is.*live at.*thank you.*parcel will.*number is.*please send a receipt", heard)
    assert SECRETS.findall(all_written_bytes(site)) == []

    job.delete()
    assert not Path(result.audio).exists()


def test_route_with_no_place_for_the_copy_refuses_it(site):
    response = site.http.post("/v1/listen?redact=pii&redact_audio=beep", content=b"RIFF")
    assert (response.status_code, "in the form of /v1/jobs" in response.text) == (400, True)


def test_command_writes_the_copy_beside_the_text(site, tmp_path):
    path = media.save(tmp_path / "a.wav", talk.line(talk.WOMAN, EMAIL))
    site.run("transcribe", path, "--redact", "email", "--redact-audio", "beep", "--out", tmp_path / "out")
    assert sorted(each.name for each in (tmp_path / "out").iterdir()) == ["a.redacted.wav", "a.txt"]
    assert header(tmp_path / "out/a.redacted.wav") == header(path)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({}, "needs redact"),
        ({"redact": "all", "translate": True}, "translate"),
        ({"redact": "all", "then": {"task": "speak"}}, "one audio file"),
    ],
)
def test_redact_audio_is_refused_where_it_would_not_be_done(site, sample, fields, reason):
    with pytest.raises(JobRefused, match=reason):
        site.fleet.transcribe(sample, redact_audio="beep", **fields)


@pytest.mark.slow
def test_job_waits_sealed_for_a_pii_unit_and_gives_no_text_if_that_fails(tmp_path, personal_call):
    tables = f'{UNITS}[units.pii]\nmodel = "{tmp_path}/inputs"'
    with Site(tmp_path, tables=tables, durable=True) as site, closing(Receiver()) as site.receiver:
        site.start("worker", "--name", "w1", "--units", "asr", log="w1")
        job = site.fleet.transcribe(personal_call, redact="all", language="en")
        until(lambda: job.info().unit == "pii", 120)
        assert (job.state, job.info().result) == ("queued", None)
        site.start("worker", "--name", "w2", "--units", "pii", log="w2")
        with pytest.raises(JobFailed) as failure:
            job.result(120)
        assert (failure.value.code, failure.value.result) == ("load_failed", None)
        assert SECRETS.findall(all_written_bytes(site)) == []
        used = {each.unit: each.audio_seconds for each in site.fleet.usage()}
        assert used["asr"] == pytest.approx(header(personal_call)[2] / media.RATE, abs=0.1)


def test_unknown_kind_is_refused_even_where_other_bad_fields_are_ignored(site, sample):
    with pytest.raises(JobRefused, match="redact"):
        site.fleet.transcribe(sample, redact=["cards"])
    post = {"data": {"redact": "cards"}, "files": {"file": sample.read_bytes()}}
    assert site.http.post("/v1/audio/transcriptions", **post).status_code == 400


def test_the_search_finds_the_words_where_nothing_is_redacted(site, call):
    """This test must come last, since it leaves the secrets in the module's Redis."""
    site.fleet.transcribe(call, language="en").result(120)
    assert len(set(SECRETS.finditer(all_written_bytes(site)))) >= 2
