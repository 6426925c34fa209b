"""Text generation through a fleet, and the pipelines in examples/."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from rig import ROOT, media, until, words
from rig.chat import SMOL, STORY
from rig.site import UNITS, Site
from rig.units import steady_voices
from speechfleet.contract import JobCancelled, JobRefused

EXAMPLES = ROOT / "examples"
#: Runs a script as if nothing of the project were installed.
BARE = "import runpy, sys; sys.modules['speechfleet'] = None; del sys.argv[0]; runpy.run_path(sys.argv[0])"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    tables = f"""{UNITS}
        [units.llm]
        model = "{SMOL}"
        max_new_tokens = 12
        [units.tts]
        model = "{steady_voices()}"
        [units.trigger]
        kind = "function"
        loader = "rig.chat:out_of_memory_trigger"
        {(EXAMPLES / "own_model" / "speechfleet.toml").read_text()}
        [residency]
        max_units = 0
    """
    with Site(tmp_path_factory.mktemp("llm"), tables=tables) as site:
        site.worker(env={"PYTHONPATH": f"{ROOT / 'tests'}:{EXAMPLES / 'own_model'}"})
        yield site


def example(site, *args):
    """Run an example script, and return its "Label: text" lines as a dict."""
    env = site.env | {"SPEECHFLEET_REDIS_URL": site.url}
    lines = subprocess.check_output([sys.executable, *args], env=env, text=True, timeout=200).splitlines()
    return dict(line.split(": ", 1) for line in lines if ": " in line)


def test_command_streams_the_text_that_its_json_holds(site):
    plain = site.run("generate", STORY)
    whole = json.loads(
        site.run("generate", "-", "--format", "json", "--cache-policy", "true", stdin=STORY).stdout
    )
    assert plain.stdout == whole["text"] + "\n"
    assert whole["new_tokens"] == 12
    assert whole["model"] == SMOL
    assert "text_cut" in plain.stderr
    wrong = site.run("generate", "Hi", "--cache-policy", "x")
    long = site.run("generate", "-", stdin="a " * 9000)
    assert wrong.returncode == 2
    assert long.returncode == 1
    assert long.stdout == ""
    assert "9031 tokens" in long.stderr
    assert "8192" in long.stderr
    with pytest.raises(JobRefused, match="prompt: is empty"):
        site.fleet.generate(" ")


def test_answer_streams_is_preempted_and_stops_when_cancelled(site):
    job = site.fleet.generate(STORY, max_new_tokens=5000, repetition_penalty=0.5, priority="low")
    stream = job.stream(60)
    assert next(stream)
    assert site.fleet.call("echo", 1, priority="high").result(30).value == 1
    progress = job.info().progress
    until(lambda: job.info().progress > progress)
    assert job.cancel()
    with pytest.raises(JobCancelled):
        list(stream)
    assert site.fleet.call("echo", 2, priority="low").result(30).value == 2


def test_out_of_memory_evicts_the_idle_units_and_the_stream_repeats_nothing(site):
    whole = site.fleet.generate(STORY, max_new_tokens=6).result(60)
    site.fleet.call("trigger").result(30)
    job = site.fleet.generate(STORY, max_new_tokens=6)
    assert "".join(job.stream(60)) == job.result().text == whole.text
    assert [each.new_tokens for each in job.result().attempts] == [3, 3]
    assert site.resident() == ["llm"]


def test_chain_transcribes_summarises_and_speaks(site):
    audio = media.save(site.inputs / "call.wav", media.speech())
    printed = example(site, "-c", BARE, EXAMPLES / "spoken_summary.py", site.url, audio)
    summary = site.fleet.generate(printed["Transcript"], system="Summarise this transcript in one sentence.")
    assert words(printed["Transcript"]) == words(media.TEXT)
    assert printed["Summary"] == summary.result(60).text
    transcribed = set(words(site.fleet.transcribe(Path(printed["Speech"])).result(60).text))
    assert len(transcribed & set(words(printed["Summary"]))) >= 5


def test_chord_over_a_folder_needs_only_celery(site):
    folder = site.inputs / "calls"
    folder.mkdir()
    for name in ("a.wav", "b.wav"):
        media.save(folder / name, media.speech())
    printed = example(site, "-c", BARE, EXAMPLES / "folder_digest.py", site.url, folder)
    assert words(printed["a.wav"]) == words(printed["b.wav"]) == words(media.TEXT)
    system = "Each paragraph is one call. Say what the calls were about."
    same = site.fleet.generate(f"{printed['a.wav']}\n\n{printed['b.wav']}", system=system)
    assert printed["Digest"] == same.result(60).text.splitlines()[0]


def test_own_model_runs_as_a_unit(site):
    site.fleet.speak("I love this. It is wonderful.").save("glad.wav", 60)
    ((mood, text),) = example(site, EXAMPLES / "own_model" / "mood.py", "glad.wav").items()
    assert mood.split()[0] == "POSITIVE"
    assert "wonderful" in text


def test_batch_transcribes_then_summarises_the_transcripts_and_speaks_rows(site, sample):
    Path("list.csv").write_text(f"audio,text,voice\n{sample},,\n,Good morning.,en_US-john-medium\n")
    assert site.fleet.batch("list.csv", "first", formats=["text", "flac"]).audio_seconds > 3
    transcript = Path("first/sample.txt").read_text()
    assert words(transcript) == words(media.TEXT)
    assert Path("first/00002.flac").read_bytes()[:4] == b"fLaC"
    status = site.fleet.batch("first", "second", unit="llm", system="Summarise.", max_new_tokens=4)
    same = site.fleet.generate(transcript.strip(), system="Summarise.", max_new_tokens=4).result(60)
    assert Path("second/sample.txt").read_text() == same.text + "\n"
    assert status.warned == 1
