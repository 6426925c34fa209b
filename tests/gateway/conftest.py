import pytest

from rig.site import UNITS, Site, free_port

KEY = "right-key"


@pytest.fixture(scope="session")
def front(tmp_path_factory):
    """A worker, and a gateway with keys and webhooks."""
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
        webhook_secret = "whsec_c2VjcmV0LW9mLXRoZS10ZXN0cw=="
    """
    with Site(tmp_path_factory.mktemp("front"), tables=tables) as site:
        site.hook_port = hook_port
        site.start("worker", "--name", "w1", "--units", "asr,tts,echo,diarize,align", log="w1")
        site.gateway(KEY)
        yield site


@pytest.fixture
def api(front):
    import openai

    # Strictly, so that a missing field or a wrong type is an error.
    with openai.OpenAI(
        base_url=f"{front.base}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True
    ) as api:
        yield api
