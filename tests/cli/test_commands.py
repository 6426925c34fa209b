import json
import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from rig import media, words
from rig.site import SPEECHFLEET, free_port
from speechfleet.cli.outputs import output_stems

pytestmark = pytest.mark.both_transports


def test_help_imports_nothing_heavy():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", SPEECHFLEET, "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "transcribe" in run.stdout
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "celery", "pydantic"}


@pytest.mark.slow
def test_bad_files_fail_by_name_and_the_others_finish(served, sample, tmp_path):
    good = [shutil.copy(sample, tmp_path / name) for name in ("a.wav", "a.mp3", "b #1 [ü].wav")]
    (tmp_path / "empty.mp3").touch()
    (tmp_path / "page.mp3").write_text("<html>Not found</html>")
    bad = [tmp_path / name for name in ("empty.mp3", "page.mp3", "gone.mp3")]
    run = served.run(
        "transcribe", *bad, *good, "--out", tmp_path / "out", "--format", "text", "--format", "SRT"
    )
    assert (run.returncode, run.stdout) == (1, "")
    for expected in ("bad_audio: empty.mp3", "bad_audio: page.mp3", "input_missing: Can't read"):
        assert expected in run.stderr
    stems = ("a.mp3", "a.wav", "b #1 [ü]")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        f"{stem}.{end}" for stem in stems for end in ("srt", "txt")
    ]
    assert words((tmp_path / "out" / "a.mp3.txt").read_text()) == words(media.TEXT)


def test_render_gives_what_transcribe_would_have(served, sample, tmp_path):
    (tmp_path / "words.txt").write_bytes("market\r\nstation\r\n".encode("utf-16"))
    options = ["--language", "ENGLISH", "--keywords-file", tmp_path / "words.txt"]
    saved = served.run("transcribe", sample, "--format", "json", *options).stdout
    (tmp_path / "a.json").write_bytes(saved.encode("utf-16"))
    no_fleet = {"SPEECHFLEET_REDIS_URL": f"redis://127.0.0.1:{free_port()}"}
    rendered = served.run("render", tmp_path / "a.json", "--format", "vtt", env=no_fleet).stdout
    assert rendered.startswith("WEBVTT\n\n00:00:00.")
    assert rendered == served.run("transcribe", sample, "--format", "vtt", *options).stdout


def test_detached_job_can_be_waited_for_and_shown(served, sample):
    job_id = served.run("transcribe", sample, "--detach", "--priority", "high").stdout.strip()
    assert words(served.run("jobs", "wait", job_id).stdout) == words(media.TEXT)
    shown = json.loads(served.run("jobs", "show", job_id, "--json").stdout)
    assert [shown[key] for key in ("id", "unit", "state", "progress", "error")] == [
        job_id,
        "asr",
        "succeeded",
        1,
        None,
    ]
    assert shown["result"]["text"] in served.run("jobs", "show", job_id).stdout


def test_failed_job_exits_with_1(served):
    job_id = served.run("call", "echo", "-", "--detach", stdin='{"raise": "torn page"}').stdout.strip()
    run = served.run("jobs", "wait", job_id)
    assert (run.returncode, run.stderr) == (1, "Error: unit_failed: ValueError: torn page\n")


def test_error_reaches_no_terminal_as_escape_codes(served):
    job = served.fleet.call("echo", {"raise": "\x1b]0;title\x07\x1b[2J\x9b"})
    waited = served.run("jobs", "wait", job.id).stderr
    for text in (waited, served.run("jobs", "show", job.id).stdout):
        assert ("title" in text, set(text) & set("\x1b\x07\x9b")) == (True, set())


@pytest.mark.parametrize(
    "command",
    [
        "transcribe a.wav --keywords-file big",
        "call echo - <big",
        "render big",
        "status --config big",
        "speak --text-file big --out a.wav",
        "align a.wav --text-file big",
    ],
)
@pytest.mark.redis_only
def test_huge_file_is_refused_before_it_fills_the_memory(served, command):
    with (served.folder / "big").open("wb") as file:
        file.truncate(3 * 10**9)
    capped = ["sh", "-c", f'ulimit -v 2000000; exec "$0" {command}', SPEECHFLEET]
    run = subprocess.run(capped, cwd=served.folder, env=served.env, capture_output=True, text=True)
    assert (run.returncode in (1, 2), "limit" in run.stderr, "Traceback" in run.stderr) == (True, True, False)


def test_status_lists_workers_and_queues(served):
    assert json.loads(served.run("call", "echo", "-5").stdout)["value"] == -5
    status = json.loads(served.run("status", "--json").stdout)
    (worker,) = status["workers"]
    assert (status["queues"]["echo"], worker["name"]) == (0, "w1")
    assert {"unit", "bytes", "idle_for"} <= set(worker["resident"][0])
    assert "w1" in served.run("--config", served.client_config, "status").stdout


@pytest.mark.slow
def test_terminal_shows_a_progress_bar(served, tmp_path):
    path = media.save(tmp_path / "long.wav", np.tile(media.speech(), 90))
    screen, device = pty.openpty()
    env = served.client_env | {"TERM": "xterm", "COLUMNS": "200"}
    command = [SPEECHFLEET, "transcribe", path]
    with subprocess.Popen(command, cwd=served.folder, env=env, stdout=subprocess.DEVNULL, stderr=device):
        os.close(device)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert b"long.wav: running" in shown
    assert any(f" {share}%".encode() in shown for share in range(20, 100))


@pytest.mark.parametrize(
    ("args", "env", "status", "message"),
    [
        (["transcribe", "a.wav", "--language", "Klingon"], {}, 2, "not a known language"),
        (["transcribe", "a.wav", "--format", "doc"], {}, 2, "doc"),
        (["transcribe", "a.wav", "--unit", "asr-fst"], {}, 2, "did you mean 'asr-fast'"),
        (["transcribe", "a.wav", "--keywords-file", "gone.txt"], {}, 2, "gone.txt"),
        (["transcribe", "a.wav", "--out", "speechfleet.toml"], {}, 2, "as the folder for the outputs"),
        (["call", "echo", "{oops"], {}, 2, "not JSON"),
        (["render", "speechfleet.toml"], {}, 2, "not a transcript"),
        (["jobs", "show", "nope"], {}, 2, "no job 'nope'"),
        (["jobs", "show", "\udcff"], {}, 2, "no job"),
        (["status"], {"SPEECHFLEET_REDIS_URL": "unix:///a.sock?socket_timeout=x"}, 2, "socket_timeout"),
        (["worker"], {"SPEECHFLEET_RESULT_URL": "unix:///nowhere.sock"}, 3, "nowhere.sock"),
        (["worker", "--units", "ecko"], {}, 2, "did you mean 'echo'"),
        (["flower", "--host", "0.0.0.0"], {}, 2, "needs a password"),
        (["status", "--config", "gone.toml"], {}, 2, "gone.toml"),
        (["status"], {"SPEECHFLEET_DEVISE": "cpu"}, 2, "SPEECHFLEET_DEVICE"),
        (["call", "echo", "1"], {"SPEECHFLEET_REDIS_URL": "unix:///nowhere.sock"}, 3, "nowhere.sock"),
    ],
)
@pytest.mark.slow
@pytest.mark.redis_only
def test_mistake_gets_its_exit_status_and_no_traceback(served, args, env, status, message):
    run = served.run(*args, env=env)
    assert (run.returncode, run.stdout) == (status, "")
    assert message in run.stderr
    assert "Traceback" not in run.stderr


@pytest.mark.parametrize(
    ("inputs", "stems"),
    [
        (["a.mp3", "b.v2.wav"], ["a", "b.v2"]),
        (["a.mp3", "A.wav", "c.wav"], ["a.mp3", "A.wav", "c"]),
        (["a.mp3", "a.wav", "a.wav.flac"], ["a.mp3", "a.wav", "a.wav.flac"]),
        (["x/a.wav", "y/a.wav"], ["x/a.wav", "y/a.wav"]),
        (["out/a.txt"], ["a.txt"]),
        (["https://host/x/a.wav?sig=1", "https://host/y/a.wav"], ["a.wav.1", "a.wav.2"]),
        (["https://host/..%2F..%2Fa.wav"], [".._.._a"]),
    ],
)
def test_no_two_inputs_share_an_output(inputs, stems):
    assert output_stems(inputs, Path("out"), ["text"]) == [Path("out", stem) for stem in stems]
