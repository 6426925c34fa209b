"""A key's quotas, which hold across gateways, and its usage."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, date, datetime
from pathlib import Path

import httpx2
import pytest
from websockets.sync.client import connect

from rig import media, until, words
from rig.site import UNITS, Site
from speechfleet.client import Fleet
from speechfleet.contract import FleetBusy
from speechfleet.store import keys

CALL = {"task": "call", "unit": "echo"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    from rig.chat import SMOL
    from rig.units import steady_voices

    tables = f"""{UNITS}
        [units.idle]
        kind = "function"
        loader = "rig.loaders:load"
        [units.deaf]
        kind = "whisper"
        model = "openai/whisper-tiny"
        [units.tts]
        model = "{steady_voices()}"
        [units.llm]
        model = "{SMOL}"
        [gateway.keys]
        few = {{ key = "few", max_active = 5 }}
        slow = {{ key = "slow", requests_per_minute = 7 }}
        brief = {{ key = "brief", audio_hours_per_day = 0.002 }}
        humble = {{ key = "humble", max_priority = "low" }}
        counted = {{ key = "counted" }}
        talker = {{ key = "talker" }}
        queuer = {{ key = "queuer", audio_hours_per_day = 0.01 }}
        pair = {{ key = "pair", max_active = 2 }}
        single = {{ key = "single", max_sessions = 1 }}
        quitter = {{ key = "quitter" }}
    """
    with Site(tmp_path_factory.mktemp("quotas"), tables=tables) as site:
        site.worker("w1", "--units", "asr,echo,tts,llm")
        site.gateway()
        site.first = site.base
        site.gateway()
        yield site


def post(site, key, spec, number=0):
    url = f"{(site.base, site.first)[number % 2]}/v1/jobs"
    return site.http.post(url, json=spec, headers={"X-API-Key": key})


def fleet_of(site, key):
    return site.closing(Fleet(gateway_url=site.base, api_key=key))


def refusals(replies):
    found = [each for each in replies if each.status_code == 429]
    assert all(int(each.headers["retry-after"]) > 0 for each in found)
    errors = [each.json()["error"] for each in found]
    assert all(each["param"] in each["message"] and each["code"] == "quota_exceeded" for each in errors)
    return [each["param"] for each in errors]


def test_active_jobs_are_bounded_across_gateways_also_for_a_retry(site):
    with ThreadPoolExecutor(20) as pool:
        replies = list(pool.map(lambda number: post(site, "few", CALL | {"unit": "idle"}, number), range(40)))
    assert refusals(replies) == ["max_active"] * 35
    fleet = fleet_of(site, "few")
    (first := fleet.job(fleet.jobs()[0].id)).cancel()
    fleet.call("idle")
    with pytest.raises(FleetBusy, match="max_active"):
        first.retry()
    assert post(site, "counted", {"task": "call", "unit": "idle"}).status_code == 202
    assert site.http.post("/v1/jobs/cancel", headers={"X-API-Key": "few"}).json() == {"cancelled": 5}
    Path("list.csv").write_text("payload\n" + "1\n" * 30)
    assert fleet.batch("list.csv", "out", unit="echo").succeeded == 30


def test_requests_a_minute_are_bounded_across_gateways_and_following_a_job_is_free(site):
    job = (fleet := fleet_of(site, "slow")).call("echo", 1)
    with ThreadPoolExecutor(10) as pool:
        replies = list(pool.map(lambda number: post(site, "slow", CALL, number), range(20)))
    assert refusals(replies) == ["requests_per_minute"] * 14
    assert [job.result(30).value for _ in range(10)] == [1] * 10
    for token, time in site.redis.zrange(keys.requests("slow"), 0, 0, withscores=True):
        site.redis.zadd(keys.requests("slow"), {token: time - 60})
    fleet.call("echo")
    with pytest.raises(FleetBusy) as caught:
        fleet.call("echo")
    assert caught.value.quota == "requests_per_minute"
    assert 0 < caught.value.retry_after <= 60


def test_audio_of_a_day_is_bounded_and_other_jobs_go_on(site, sample):
    fleet = fleet_of(site, "brief")
    while sum(each.audio_seconds for each in fleet.usage()) < 7.2:
        fleet.transcribe(sample).result(120)
    headers = {"X-API-Key": "brief"}
    replies = [
        site.http.post("/v1/audio/transcriptions", files={"file": sample.read_bytes()}, headers=headers)
    ]
    replies += [post(site, "brief", {"task": "speak", "text": "Hi"}), post(site, "brief", CALL)]
    assert refusals(replies) == ["audio_hours_per_day"] * 2
    with connect(f"ws://127.0.0.1:{site.port}/v1/audio/stream?api_key=brief") as talk:
        assert json.loads(talk.recv(30))["error"]["param"] == "audio_hours_per_day"


def test_queued_audio_counts_towards_the_day_until_its_job_ends(site, tmp_path):
    clip = media.save(tmp_path / "ten.wav", media.silence(10))
    fleet = fleet_of(site, "queuer")
    jobs = [fleet.transcribe(clip, unit="deaf") for _ in range(4)]

    def assert_is_refused(send):
        with pytest.raises(FleetBusy) as caught:
            send()
        assert (caught.value.quota, caught.value.retry_after) == ("audio_hours_per_day", 2)

    assert_is_refused(lambda: fleet.transcribe(clip, unit="deaf"))
    jobs[0].cancel()
    jobs.append(fleet.transcribe(clip, unit="deaf"))
    assert_is_refused(jobs[0].retry)
    jobs[1].delete()
    jobs[0].retry()
    assert site.redis.hget(keys.RESERVED, "queuer") == "40"
    site.http.post("/v1/jobs/cancel", headers={"X-API-Key": "queuer"})
    assert not site.redis.hexists(keys.RESERVED, "queuer")


@pytest.mark.parametrize(
    ("key", "quota", "limit"), [("single", "max_sessions", 1), ("pair", "max_active", 2)]
)
def test_sessions_are_bounded_across_gateways_until_one_closes(site, key, quota, limit):
    def open_session(base):
        url = f"{base.replace('http', 'ws')}/v1/realtime?intent=transcription&api_key={key}"
        session = stack.enter_context(connect(url))
        return session, json.loads(session.recv(30))

    with ExitStack() as stack:
        opened = [open_session(site.first)[0] for _ in range(limit)]
        error = open_session(site.base)[1]["error"]
        assert (error["code"], error["param"]) == ("quota_exceeded", quota)
        opened[0].close()
        until(lambda: site.redis.zcard(keys.sessions(key)) < limit)
        assert open_session(site.base)[1]["type"] == "session.created"
    until(lambda: not site.redis.exists(keys.sessions(key)))


def test_open_session_is_served_while_other_jobs_fill_max_active(site):
    with connect(f"ws://127.0.0.1:{site.port}/v1/audio/stream?api_key=pair") as talk:
        until(lambda: site.redis.exists(keys.sessions("pair")))
        jobs = [fleet_of(site, "pair").call("idle") for _ in range(2)]
        talk.send((media.speech() * 32_767).astype("<i2").tobytes())
        talk.send('{"type": "end"}')
        finals = [each["text"] for each in map(json.loads, talk) if each["type"] == "final"]
    for job in jobs:
        job.cancel()
    assert words(" ".join(finals)) == words(media.TEXT)


@pytest.mark.slow
def test_streams_that_are_hung_up_on_count_what_they_made(site):
    story = {"role": "user", "content": "Count from one to five hundred, in words."}
    for route, request in (
        ("chat/completions", {"model": "llm", "messages": [story], "temperature": 0, "stream": True}),
        ("audio/speech", {"model": "tts", "voice": "alloy", "input": "Good morning to you. " * 3_000}),
    ):
        with site.http.stream(
            "POST", f"/v1/{route}", json=request, headers={"X-API-Key": "quitter"}, timeout=200
        ) as response:
            assert len(list(itertools.islice(response.iter_raw(), 3))) == 3
    fleet = fleet_of(site, "quitter")
    until(lambda: {each.state for each in fleet.jobs()} == {"cancelled"})
    rows = {each.unit: each for each in fleet.usage()}
    assert 20 < rows["llm"].tokens < 1_000
    assert rows["tts"].characters / rows["tts"].audio_seconds == pytest.approx(14, rel=0.5)


def test_priority_is_refused_if_it_is_asked_for_and_otherwise_lowered(site):
    replies = [post(site, "humble", CALL | {"priority": each}) for each in ("high", "normal", "low", None)]
    assert refusals(replies) == ["max_priority"] * 2
    assert replies[3].json()["priority"] == "low"
    assert fleet_of(site, "humble").call("echo").info().priority == "low"


@pytest.mark.slow
def test_usage_has_each_amount_by_unit_and_outlasts_the_jobs(site, sample):
    fleet = fleet_of(site, "counted")
    jobs = [fleet.transcribe(sample), fleet.transcribe(sample), fleet.speak("Good morning.")]
    jobs += [fleet.generate("Hi", max_new_tokens=3), fleet.call("echo", {"sleep": 0.3})]
    transcribed, _, said, answer, _ = (job.result(200) for job in jobs)
    for job in jobs:
        job.delete()
    rows = {each.unit: each for each in fleet.usage()}
    assert {
        unit: (row.jobs, row.audio_seconds, row.characters, row.tokens) for unit, row in rows.items()
    } == {
        "asr": (2, pytest.approx(2 * transcribed.duration), 0, 0),
        "tts": (1, said.duration, 13, 0),
        "llm": (1, 0, 0, answer.input_tokens + 3),
        "echo": (1, 0, 0, 0),
    }
    assert rows["echo"].device_seconds >= 0.3 < sum(each.device_seconds for each in rows.values())
    assert {each.key for each in rows.values()} == {"counted"}
    assert abs((date.fromisoformat(rows["asr"].day) - datetime.now(UTC).date()).days) <= 1
    everyones = json.loads(site.run("usage", "--json").stdout)
    assert rows["asr"].model_dump() in everyones
    assert "counted" in site.run("usage").stdout
    assert fleet.usage(until=date(2020, 1, 1)) == []


def test_dictation_counts_each_utterance_once_and_keeps_no_text(site):
    audio = (media.speech() * 32_767).astype("<i2").tobytes()
    with connect(f"ws://127.0.0.1:{site.port}/v1/audio/stream?api_key=talker") as talk:
        talk.send(audio[:64_000])
        talk.recv(60)
        talk.send(audio[64_000:])
        talk.send('{"type": "end"}')
        finals = [each for each in map(json.loads, talk) if each["type"] == "final"]
    (row,) = until(fleet_of(site, "talker").usage)
    assert row.jobs == len(finals)
    assert row.audio_seconds == pytest.approx(len(audio) / 32_000, abs=0.5)
    assert httpx2.get(f"{site.base}/v1/usage", headers={"X-API-Key": "talker"}).json() == {
        "usage": [row.model_dump()]
    }
    until(lambda: not fleet_of(site, "talker").jobs())
