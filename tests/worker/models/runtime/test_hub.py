import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from speechfleet.contract import FleetError
from speechfleet.contract.transient import is_transient
from speechfleet.worker.models.runtime.hub import model_file, model_folder

SCRIPT = """
from speechfleet.worker.models.runtime.hub import model_folder
folder = model_folder("openai/whisper-tiny", None, lambda activity, share: print(activity, share))
print((folder / "model.safetensors").exists())
"""


def test_download_reports_progress_and_is_then_found_with_no_network(tmp_path):
    def fetch(**variables):
        env = os.environ | {"HF_HUB_CACHE": str(tmp_path)} | variables
        return subprocess.check_output([sys.executable, "-c", SCRIPT], env=env, text=True).splitlines()

    *announced, whole = fetch()
    assert whole == "True"
    assert announced[0] == "downloading openai/whisper-tiny None"
    assert 0 < max(float(line.split()[-1]) for line in announced[2:]) <= 1
    assert fetch(HF_HUB_OFFLINE="1") == ["True"]


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [
        (401, "GatedRepo", "accept its terms on its page, and set HF_TOKEN"),
        (403, "", "accept its terms on its page, and set HF_TOKEN"),
        (401, "RepoNotFound", "no such model.*If it is private, set HF_TOKEN"),
        (404, "RepoNotFound", "no such model"),
        (404, "RevisionNotFound", "no such model, revision or file"),
    ],
)
def test_refusal_by_the_hub_is_no_network_fault(monkeypatch, tmp_path, status, code, advice):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr(
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE",
            url + "/{repo_id}/resolve/{revision}/{filename}",
        )
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        for fetch in (lambda *rest: model_folder("a/b", *rest), lambda *rest: model_file("a/b", "c", *rest)):
            with pytest.raises(FleetError, match=advice) as caught:
                fetch(None, lambda *_: None)
            assert ("network" in caught.value.message, is_transient(caught.value)) == (False, False)
        server.shutdown()
