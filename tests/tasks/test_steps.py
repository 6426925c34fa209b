"""The steps of `then`, on real workers."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from rig import media, until, words
from rig.chat import SMOL
from rig.receiver import Receiver
from rig.site import UNITS, Site
from rig.units import steady_voices
from speechfleet.contract import CallResult, Generation, JobFailed, JobRefused, Speech, Transcript

ECHO = {"task": "call", "unit": "echo"}
SECOND = '[units.second]\nkind = "function"\nloader = "rig.loaders:load"\n'


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    tables = f"""{UNITS}{SECOND}
        [units.tts]
        model = "{steady_voices()}"
        [units.llm]
        model = "{SMOL}"
        max_new_tokens = 6
        [residency]
        max_units = 0
    """
    with Site(tmp_path_factory.mktemp("steps"), tables=tables) as site, closing(Receiver()) as site.receiver:
        site.worker()
        site.gateway(env=site.receiver.env)
        yield site


@pytest.mark.slow
def test_transcript_goes_through_a_function_to_a_chat_model_as_one_job(served, sample):
    before = len(served.fleet.jobs())
    job = served.fleet.transcribe(sample, then=[ECHO, {"task": "generate", "system": "Summarise."}])
    result = job.result(200)
    assert [type(each) for each in (result, *result.then)] == [Transcript, CallResult, Generation]
    assert result.then[0].value["text"] == result.text
    assert result.then[1].text == served.fleet.generate(result.text, system="Summarise.").result(100).text
    assert list(job.stream()) == result.segments
    assert len(served.fleet.jobs()) == before + 2
    assert {each.unit for each in served.fleet.usage()} == {"asr", "echo", "llm"}


def test_functions_text_feeds_a_built_in_task_in_a_celery_chain_too(served):
    app = served.producer()
    first = app.signature("speechfleet.call", kwargs={"payload": {"text": "Hello."}}, queue="unit.echo")
    last = (first | app.signature("speechfleet.speak", queue="unit.tts")).apply_async()
    until(last.ready, 120)
    assert 0.3 < last.result["duration"] < 2


def test_speech_of_a_step_is_transcribed_by_the_next_and_saved(served, tmp_path):
    job = served.fleet.call(
        "echo", media.FIRST, then=[{"task": "speak"}, {"task": "transcribe", "diarize": True}]
    )
    speech, transcript = job.save(tmp_path / "a.wav", 200).then
    assert isinstance(speech, Speech)
    assert words(transcript.text) == words(media.FIRST)
    assert {each.speaker for each in transcript.segments} == {"SPEAKER_00"}
    assert served.http.get(f"/v1/jobs/{job.id}/audio").content == (tmp_path / "a.wav").read_bytes()
    assert served.http.get(f"/v1/jobs/{job.id}").json()["result"]["then"][0]["audio"].startswith("/v1/jobs/")
    job.delete()
    until(lambda: not [each for each in served.leftovers(job.id) if job.id in each])


def test_step_that_reads_audio_gets_the_jobs_recording(served, sample):
    (aligned,) = served.fleet.transcribe(sample, then=[{"task": "align"}]).result(200).then
    assert words(" ".join(word.word for each in aligned.segments for word in each.words)) == words(media.TEXT)


def test_bare_producer_the_gateway_the_commands_and_a_batch_take_steps(served, sample):
    fields = {"payload": "a", "then": [{"task": "call", "unit": "second"}]}
    bare = served.producer().send_task("speechfleet.call", kwargs=fields, queue="unit.echo")
    until(bare.ready)
    sent = served.http.post("/v1/jobs", json=ECHO | fields | {"webhook": served.receiver.url}).json()
    (event,) = until(lambda: [each for each in served.receiver.events if each["data"]["id"] == sent["id"]])
    Path("list.jsonl").write_text(json.dumps({"unit": "echo", "output": "a"} | fields))
    served.fleet.batch("list.jsonl", "out")
    results = [
        bare.result,
        event["data"]["result"],
        json.loads(served.run("call", "echo", '"a"', "--then", json.dumps(fields["then"])).stdout),
        json.loads(Path("out/a.json").read_text()),
    ]
    assert [each["then"][0]["value"]["value"] for each in results] == ["a"] * 4
    post = {"data": {"then": json.dumps([ECHO])}, "files": {"file": sample.read_bytes()}}
    transcript = served.http.post("/v1/audio/transcriptions", **post).json()
    assert transcript["then"][0]["value"]["text"] == transcript["text"]


def test_failed_step_fails_the_job_by_name_and_a_retry_ends_it(served, tmp_path):
    step = ECHO | {"unit": "second", "payload": {"needs": str(tmp_path / "needed")}}
    job = served.fleet.call("echo", "a", then=[ECHO, step])
    with pytest.raises(JobFailed, match="Step 2 of then, call: FileNotFoundError") as failure:
        job.result(60)
    assert failure.value.result.value == "a"
    assert [step.value["value"] for step in failure.value.result.then] == ["a"]
    (tmp_path / "needed").write_text("there")
    job.retry()
    assert [job.result(60).value, job.result().then[1].value, len(job.result().then)] == ["a", "there", 2]


def test_transcript_reaches_every_caller_though_its_step_fails(served, sample, tmp_path):
    steps = json.dumps([ECHO | {"unit": "second", "payload": {"needs": str(tmp_path / "needed")}}])
    run = served.run("transcribe", sample, "--then", steps)
    assert run.returncode == 1
    assert words(run.stdout) == words(media.TEXT)
    reply = served.http.post(
        "/v1/audio/transcriptions", data={"then": steps}, files={"file": sample.read_bytes()}
    )
    assert reply.status_code == 500
    assert words(reply.json()["result"]["text"]) == words(media.TEXT)

    Path("list.csv").write_text(f"audio,output\n{sample},a\n")
    status = served.fleet.batch("list.csv", "out", then=json.loads(steps))
    assert (status.failed, status.stale) == (1, 0)
    assert words(Path("out/a.txt").read_text()) == words(media.TEXT)
    (tmp_path / "needed").write_text("there")
    assert served.fleet.batch("list.csv", "out", then=json.loads(steps)).succeeded == 1
    assert json.loads(Path("out/a.json").read_text())["then"][0]["value"] == "there"


@pytest.mark.parametrize("summary", [{"system": "Summarise."}, {"prompt": "Summarise this call."}])
def test_steps_after_silence_are_skipped_with_a_warning(served, tmp_path, summary):
    silence = media.save(tmp_path / "silence.wav", media.silence(2))
    steps = [
        {"task": "generate", **summary},
        {"task": "speak"},
        {"task": "transcribe", "diarize": True},
        ECHO,
    ]
    result = served.fleet.transcribe(silence, then=steps).result(100)
    assert result.text == result.then[0].text == result.then[2].text == ""
    assert [[each.code for each in step.warnings] for step in result.then] == [*[["step_skipped"]] * 3, []]

    Path("list.csv").write_text(f"audio\n{silence}\n")
    assert served.fleet.batch("list.csv", "out", then=steps).warned == 1
    assert sorted(path.name for path in Path("out").glob("silence.*")) == ["silence.json", "silence.txt"]
    assert served.fleet.batch("list.csv", "out", then=steps).skipped == 1


@pytest.mark.parametrize(
    ("steps", "refusal"),
    [
        ([{"task": "redact"}], "redact is a field of transcribe"),
        ([{"task": "generate", "sistem": "a"}], "Step 1 of then, generate: .*sistem"),
        ([ECHO | {"unit": "nothing"}], "unknown_unit"),
        ([{"task": "transcribe"}], "needs a recording"),
        ([{"task": "speak", "voice": "nobody"}], "unknown_voice"),
        ([{"task": "speak"}] * 2, "only once"),
        ([ECHO] * 9, "at most 8"),
        ("generate", "then"),
    ],
)
def test_step_that_can_never_run_is_refused_at_once(served, steps, refusal):
    with pytest.raises(JobRefused, match=refusal):
        served.fleet.call("echo", "a", then=steps)


def test_bare_job_with_a_bad_step_fails_before_its_own_task_runs(served, tmp_path):
    fields = {"payload": {"note": str(tmp_path / "calls")}, "then": [ECHO | {"unit": "nothing"}]}
    bare = served.producer().send_task("speechfleet.call", kwargs=fields, queue="unit.echo")
    until(bare.ready)
    assert bare.result.args[0] == "unknown_unit"
    assert not ((tmp_path / "calls").exists())


@pytest.mark.slow
def test_crash_between_steps_and_in_one_repeats_no_finished_step(tmp_path):
    with Site(tmp_path, tables=UNITS + SECOND) as site:
        first = site.worker("w1", "--units", "echo")
        calls = str(tmp_path / "calls")
        step = {"task": "call", "unit": "second", "payload": {"note": calls, "line": 2, "until": "go"}}
        job = site.fleet.call("echo", {"note": calls, "line": 1}, then=[step], link={"task": "mine.done"})
        until(lambda: job.info().step == 1)
        assert job.state == "queued"
        assert job.info().unit == "second"
        assert job.info().progress == 0.5
        site.kill(first)
        second = site.worker("w2")
        until(lambda: site.lines("calls") == ["1", "2"])
        site.kill(second)
        (tmp_path / "go").touch()
        site.worker("w3")
        assert job.result(60).then[0].value == step["payload"]
        assert site.lines("calls") == ["1", "2", "2"]
        until(lambda: site.redis.llen("celery") == 1)
