import http.server
import os
import threading

import fsspec
import pytest

from speechfleet.contract import FleetError
from speechfleet.worker.jobs.inputs import AudioInput


def read(location, *roots):
    try:
        with AudioInput(str(location), [str(root) for root in roots]).open() as source, source.open() as file:
            file.seek(0)
            return file.read()
    except FleetError as error:
        return error.code


@pytest.fixture
def root(tmp_path):
    for folder in ("in", "in-private"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a b.wav").write_text(folder)
    (tmp_path / "in" / "out.wav").symlink_to(tmp_path / "in-private" / "a b.wav")
    (tmp_path / "in" / "door").symlink_to(tmp_path / "in-private")
    (tmp_path / "alias").symlink_to(tmp_path / "in")
    return tmp_path / "in"


def test_file_inside_a_root_opens_by_any_spelling(root):
    for location in (root / "a b.wav", (root / "a b.wav").as_uri(), f"{root}/../alias/a b.wav"):
        assert read(location, root) == read(location, root.parent / "alias") == b"in"


@pytest.mark.parametrize(
    "location",
    [
        "{}/../in-private/a b.wav",
        "{}-private/a b.wav",
        "{}/out.wav",
        "{}/door/a b.wav",
        "{}/../missing.wav",
        "file://{}/%2e%2e/in-private/a b.wav",
        "local://{}-private/a b.wav",
        "simplecache::file://{}-private/a b.wav",
        "in/a b.wav",
        "{}/a\0.wav",
    ],
)
def test_what_lies_outside_is_refused(root, location):
    assert read(location.format(root), root) == "invalid_request"


def test_unreadable_inputs_get_their_own_codes(root):
    os.mkfifo(root / "pipe")
    with (root / "huge.wav").open("wb") as file:
        file.truncate(5 * 10**9 + 1)
    codes = [read(root / name, root) for name in ("gone.wav", "pipe", ".", "huge.wav")]
    assert codes == ["input_missing", "bad_audio", "bad_audio", "too_large"]


def test_url_root_admits_only_what_is_under_it():
    fsspec.filesystem("memory").pipe({"/calls/a[1].wav": b"call", "/calls-private/a.wav": b"private"})
    assert read("memory://calls/a[1].wav", "memory://calls") == b"call"
    assert read("memory://calls-private/a.wav", "memory://calls") == "invalid_request"
    assert read("memory://calls/../calls-private/a.wav", "memory://calls") == "invalid_request"


def test_http_input_stays_inside_its_root_and_arrives_whole():
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response({"/in/away": 302, "/in/gone": 404}.get(self.path, 200))
            self.send_header("Location", "/private/a.wav")
            self.send_header("Content-Length", "99" if self.path == "/in/cut" else "4")
            self.end_headers()
            self.wfile.write(b"call")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        root = f"http://127.0.0.1:{server.server_port}/in"
        try:
            outcomes = [read(f"{root}/{name}", root) for name in ("a.wav?sig=1", "away", "gone", "cut")]
        finally:
            server.shutdown()
    assert outcomes == [b"call", "invalid_request", "input_missing", "input_missing"]
    assert "/private/a.wav" not in asked
