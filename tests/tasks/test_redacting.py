"""`redact` through a fleet: nothing that it takes out is kept or sent anywhere."""

import json
import re
from contextlib import closing

import numpy as np
import pytest

from rig import media, talk, until, words
from rig.receiver import Receiver
from rig.site import UNITS, Site
from speechfleet.contract import JobRefused
from speechfleet.store import keys

BEFORE, AFTER = "Good morning, my card number is", "The price was $45.50 in 1998, and we open at 9:30."
GROUPS = ["four five three nine,", "one four eight eight,", "zero three four three,", "six four six seven."]
EMAIL = "My email is margaret at riverside dot org."
#: The ways that a model may write the secrets. Ids and ciphertext have digits too, so a bare group of 4 isn't enough.
SECRETS = re.compile(
    rb"(?i)4539[ ,-]{0,2}1488|0343[ ,-]{0,2}6467|4[ ,-]+5[ ,-]+3[ ,-]+9|6[ ,-]+4[ ,-]+6[ ,-]+7"
    rb'|" ?(4539|1488|0343|6467)\W|five,? three|four,? six|margaret|riverside'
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


def test_unknown_kind_is_refused_even_where_other_bad_fields_are_ignored(site, sample):
    with pytest.raises(JobRefused, match="redact"):
        site.fleet.transcribe(sample, redact=["cards"])
    post = {"data": {"redact": "cards"}, "files": {"file": sample.read_bytes()}}
    assert site.http.post("/v1/audio/transcriptions", **post).status_code == 400


def test_the_search_finds_the_words_where_nothing_is_redacted(site, call):
    """This test must come last, since it leaves the secrets in the module's Redis."""
    site.fleet.transcribe(call, language="en").result(120)
    assert len(set(SECRETS.finditer(all_written_bytes(site)))) >= 2
