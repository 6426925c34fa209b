"""The file that a job's record names."""

import json
from pathlib import Path

import pytest

from speechfleet.store.jobs.spec import JobSpec


@pytest.mark.both_transports
def test_jobs_are_listed_with_the_names_that_their_files_had(site):
    # The gateway keeps a small upload in memory, and streams a large one to storage.
    sizes = {"Why now? [b]é.mp3": 9, "large?.wav": 3 * 2**20}
    for name, size in sizes.items():
        Path(name).write_bytes(bytes(size))
        site.fleet.transcribe(Path(name).absolute())
    site.fleet.call("echo")
    assert [job["file"] for job in json.loads(site.run("jobs", "list", "--json").stdout)] == [
        None,
        *reversed(sizes),
    ]
    assert site.run("jobs", "list").stdout.splitlines()[-1].endswith("  Why now? [b]é.mp3")


def test_name_cannot_send_commands_to_a_terminal(site):
    Path("a\x1b[2J\nb.wav").write_bytes(b"audio")
    site.fleet.transcribe("a\x1b[2J\nb.wav")
    assert site.run("jobs", "list").stdout.endswith("  a\\x1b[2J b.wav\n")


@pytest.mark.parametrize(
    ("stored", "file"),
    [
        (
            {"fields": {"audio": "https://ann:secret@example.com/a.mp3?key=secret"}},
            "https://example.com/a.mp3",
        ),
        ({"fields": {"audio": "https://example.com/a.mp3#secret"}}, "https://example.com/a.mp3"),
        ({"fields": {"audio": "s3://calls/a #1.mp3"}}, "s3://calls/a #1.mp3"),
        ({"fields": {"audio": "/calls/\udcff.mp3"}}, "\\udcff.mp3"),
        ({"fields": {"audio": 7}}, None),
        ({"previous": [{"audio": "/storage/speech.wav"}]}, "speech.wav"),
        ({"upload": "/storage/inputs/1234/from an older client.wav"}, "from an older client.wav"),
    ],
)
def test_file_is_found_in_any_spec_and_has_no_secrets(stored, file):
    assert JobSpec(task="speechfleet.transcribe", unit="asr", priority="low", **stored).file == file
