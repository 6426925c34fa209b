import socket

import pytest

from rig.site import UNITS, Site, free_port

KEY = "right-key"
WEBHOOK_SECRET = "whsec_c2VjcmV0LW9mLXRoZS10ZXN0cw=="


@pytest.fixture(scope="session")
def front(tmp_path_factory):
    """The fleet that most route tests share: a worker, and a gateway with keys and webhooks.

    No worker serves the unit `idle`, so its jobs stay queued.
    """
    from rig.units import steady_voices

    hook_port = free_port()
    tables = f"""{UNITS}
        [units.tts]
        model = "{steady_voices()}"
        [units.idle]
        kind = "whisper"
        model = "openai/whisper-base"
        [residency]
        max_units = 0
        [gateway]
        api_keys = ["other-key", "{KEY}"]
        max_upload_bytes = "3MB"
        webhook_prefixes = ["http://127.0.0.1:{hook_port}/hooks"]
        webhook_secret = "{WEBHOOK_SECRET}"
    """
    with Site(tmp_path_factory.mktemp("front"), tables=tables) as site:
        site.hook_port = hook_port
        site.webhook_secret = WEBHOOK_SECRET
        site.start("worker", "--name", "w1", "--units", "asr,tts,echo,diarize,align,pii", log="w1")
        site.gateway(KEY)
        yield site


@pytest.fixture
def api(front):
    import openai

    # Strict validation makes a response with a missing field or a wrong type an error.
    with openai.OpenAI(
        base_url=f"{front.base}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True
    ) as api:
        yield api


@pytest.fixture
def send_raw(front):
    """Sends the start of a request over a plain socket, so that a test can hold back the rest of its body."""

    def send(head, body=b""):
        connection = socket.create_connection(("127.0.0.1", front.port), 30)
        connection.sendall(head.replace("\n", "\r\n").encode() + b"\r\n\r\n" + body)
        return connection

    return send
