"""A whole fleet on the GPU under `make gpu-check`, and otherwise on the CPU. It uses only what the GPU kit has."""

import json

import numpy as np
import psutil
import pytest

from rig import media, until, words
from rig.chat import tiny_chat
from rig.classifiers import tiny_privacy_filter
from rig.ctc import tiny_wav2vec2
from rig.kokoro import kokoro_voices
from rig.parakeet import tiny_parakeet
from rig.qwen import tiny_qwen
from rig.site import Site
from speechfleet.contract import JobFailed
from speechfleet.contract.kinds import KINDS
from speechfleet.worker.residency import CudaProbe

WEIGHT_BYTES = 2**29
WITHOUT_JOB_PROCESSES = ("function", "llm")


@pytest.fixture(scope="module")
def device(pytestconfig):
    return pytestconfig.getoption("device")


@pytest.fixture(scope="module")
def site(tmp_path_factory, device, pocket, sample):
    folder = tmp_path_factory.mktemp("gpu")
    tiny_parakeet(folder / "parakeet")
    tiny_wav2vec2(folder / "ctc")
    tiny_privacy_filter(folder / "pii")
    tiny_qwen(folder / "qwen")
    tiny_chat(folder / "chat", template="{{ messages[0].content }}")
    tables = f"""
        [residency]
        sweep_seconds = 1
        [units]
        asr = {{ model = "openai/whisper-tiny" }}
        asr-torch = {{ kind = "whisper", model = "openai/whisper-tiny", engine = "torch" }}
        asr-parakeet = {{ model = "{folder}/parakeet", engine = "torch", compile = false }}
        qwen = {{ kind = "transformers", model = "{folder}/qwen" }}
        align = {{ model = "{folder}/ctc" }}
        diarize = {{ engine = "torch" }}
        pii = {{ model = "{folder}/pii" }}
        tts = {{ voices = ["en_US-ljspeech-medium"] }}
        tts-kokoro = {{ voices_dir = "{kokoro_voices()}", compile = false }}
        clone = {{ model = "{pocket}" }}
        llm = {{ model = "{folder}/chat" }}
        memory = {{ kind = "function", loader = "rig.memory:load" }}
        large = {{ kind = "function", loader = "rig.memory:load", options.weights = {WEIGHT_BYTES} }}
        idle = {{ kind = "function", loader = "rig.memory:load", options.weights = {WEIGHT_BYTES}, idle_seconds = 2 }}
    """
    with Site(folder, f'device = "{device}"\njob_processes = 2\nlog_format = "json"', tables) as site:
        site.first_worker = site.worker()
        # A backlog starts the job processes, and they stay for as long as any unit does.
        for job in [site.fleet.transcribe(sample, unit="asr-parakeet", language="en") for _ in range(8)]:
            job.result(120)
        yield site


def resident(site, name="w1"):
    return {each.unit: each.device for each in site.status_of(name).resident}


def done_by_job_processes(site, unit):
    """How many of the unit's jobs the first worker's job processes have finished."""
    (device_process,) = psutil.Process(site.first_worker.pid).children()
    pids = {each.pid for each in device_process.children()}
    lines = [json.loads(line) for line in site.log("w1").splitlines() if line.endswith("}")]
    return sum(line["pid"] in pids and f"on {unit} succeeded" in line["message"] for line in lines)


def free_bytes(site, device):
    """The device's free memory. On the CPU it is minus the worker's own use, since other tests share the machine."""
    if device == "cpu":
        return -sum(each.memory_info().rss for each in psutil.Process(site.first_worker.pid).children())
    return CudaProbe(int(device.partition(":")[2])).memory().free


def _transcribed(fleet, sample, unit):
    result = fleet.transcribe(sample, unit=unit, words=True).result(120)
    return result.language == "en" and {"weather", "market", "brother", "station"} <= set(words(result.text))


def _redacted(fleet, sample, unit):
    return set(words(fleet.transcribe(sample, redact="name").result(120).text)) == {"name"}


def _cloned(fleet, sample, unit):
    fleet.voices.add("ann", sample)
    return fleet.speak("Hello there.", voice="ann").result(120).duration > 0


def _narrated(fleet, sample, unit):
    return _transcribed(fleet, fleet.speak(media.TEXT, unit=unit).result(120).audio, "asr")


def _has_text(fleet, sample, unit):
    """The language is given because random weights write nonsense, which fails a job that names none."""
    return bool(fleet.transcribe(sample, unit=unit, language="en").result(120).text)


JOBS = {
    ("whisper", "asr"): _transcribed,
    ("whisper", "asr-torch"): _transcribed,
    ("parakeet", "asr-parakeet"): _has_text,
    ("transformers", "qwen"): _has_text,
    ("ctc", "align"): lambda fleet, sample, _: fleet.align(sample, media.TEXT).result(120).text == media.TEXT,
    ("diarize", "diarize"): lambda fleet, sample, _: (
        len({each.speaker for each in fleet.diarize(sample).result(120).turns}) == 1
    ),
    ("pii", "pii"): _redacted,
    ("piper", "tts"): lambda fleet, *_: fleet.speak("Good morning to you.").result(120).duration > 0.5,
    ("kokoro", "tts-kokoro"): _narrated,
    ("clone", "clone"): _cloned,
    ("llm", "llm"): lambda fleet, *_: bool(fleet.generate("Hello", max_new_tokens=8).result(120).text),
    ("function", "memory"): lambda fleet, *_: fleet.call("memory", 7).result(120).value == 7,
}


def test_every_kind_has_a_job_here():
    assert {kind for kind, _ in JOBS} == set(KINDS)


@pytest.mark.parametrize(("kind", "unit"), JOBS)
def test_kind_runs_on_the_device(site, sample, device, kind, unit):
    def has_run_in_a_job_process():
        assert JOBS[kind, unit](site.fleet, sample, unit)
        return kind in WITHOUT_JOB_PROCESSES or done_by_job_processes(site, unit)

    # A unit's jobs run on the device process's threads until a job process has built its processor.
    until(has_run_in_a_job_process, 120)
    assert resident(site)[unit] == (KINDS[kind].default_device or device)
    assert "without CUDA graphs" not in site.log("w1")


def test_two_units_share_the_device_and_an_idle_one_gives_its_memory_back(site, sample, device):
    site.fleet.transcribe(sample, unit="asr-torch").result(120)
    site.fleet.call("idle", 0).result(60)
    assert resident(site).items() >= {"asr-torch": device, "idle": device}.items()
    before = free_bytes(site, device)
    site.beat()
    until(lambda: "idle" not in resident(site))
    assert "asr-torch" in resident(site)
    assert free_bytes(site, device) - before > 0.9 * WEIGHT_BYTES


def test_real_out_of_memory_evicts_what_is_in_the_way_and_the_next_job_runs(site, sample, device):
    site.fleet.call("large", 0).result(60)
    site.fleet.call("memory", 0).result(60)
    if device != "cpu":
        needed = free_bytes(site, device) + WEIGHT_BYTES // 2
        assert site.fleet.call("memory", needed).result(60).value == needed
        assert "large" not in resident(site)
    with pytest.raises(JobFailed) as failed:
        site.fleet.call("memory", 2**50).result(60)
    assert failed.value.code == "out_of_memory"
    assert "large" not in resident(site)
    assert _transcribed(site.fleet, sample, "asr")


@pytest.mark.slow
def test_job_outlives_kill_9_of_its_worker(site, tmp_path, device):
    copies = 30 if device == "cpu" else 400
    job = site.fleet.transcribe(
        media.save(tmp_path / "talk.wav", np.tile(media.speech(), copies)), unit="asr-torch"
    )
    until(lambda: job.info().progress > 0, 120)
    site.kill(site.first_worker)
    assert job.info().state == "running"
    site.worker("w2")
    assert words(job.result(200).text).count("weather") == pytest.approx(copies, rel=0.1)
    assert resident(site, "w2") == {"asr-torch": device}
