import http.server
import importlib
import threading
import warnings
from functools import partial

import pytest

from rig.receiver import SECRET, Receiver
from rig.site import UNITS, Site


class QuietFiles(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def teams(tmp_path_factory):
    """A fleet whose key `team` has its own `input_roots` and `webhook_prefixes`, and whose key `one` has neither."""
    served = tmp_path_factory.mktemp("served")
    files = http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietFiles, directory=served))
    threading.Thread(target=files.serve_forever, args=(0.05,), daemon=True).start()
    files_url = f"http://127.0.0.1:{files.server_port}"
    receiver = Receiver()
    tables = f"""{UNITS}
        [residency]
        max_units = 0
        [gateway]
        api_keys = ["any"]
        max_upload_bytes = "3MB"
        keys.one = {{ key = "one", max_sessions = 1 }}
        [gateway.keys.team]
        key = "team"
        input_roots = ["{files_url}/team"]
        webhook_prefixes = ["{receiver.url}"]
        webhook_secret = "{SECRET}"
    """
    with files, Site(tmp_path_factory.mktemp("deepgram"), tables=tables) as site:
        site.served, site.files_url, site.receiver = served, files_url, site.closing(receiver)
        site.env["SPEECHFLEET_INPUT_ROOTS"] = files_url
        site.start("worker", "--name", "w1", "--units", "asr,diarize", log="w1")
        site.gateway("team")
        yield site
        files.shutdown()


@pytest.fixture
def deepgram(teams):
    """Makes Deepgram's own client for a key. Every one of its addresses is the gateway's."""
    import httpx
    from deepgram import DeepgramClient, DeepgramClientEnvironment

    # The client imports names that websockets has deprecated.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        importlib.import_module("deepgram.listen.v1.client")

    ws = teams.base.replace("http", "ws")
    environment = DeepgramClientEnvironment(base=teams.base, production=ws, agent=ws, agent_rest=teams.base)
    with httpx.Client(timeout=120, trust_env=False) as http:
        yield (
            lambda key="team": (
                DeepgramClient(
                    api_key=key,
                    environment=environment,
                    httpx_client=http,
                    max_retries=0,
                    telemetry_opt_out=True,
                ).listen.v1
            )
        )
