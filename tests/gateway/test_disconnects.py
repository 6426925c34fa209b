"""Callers that stall, hang up or call again."""

import socket
import sys
import time
from contextlib import ExitStack

import numpy as np
import openai
import pytest
from websockets.client import ClientProtocol
from websockets.uri import parse_uri

from rig import media, until, words
from speechfleet.gateway.access import MAX_CALLS

BODY = b'{"task": "call", "unit": "echo"}'
HEAD = b"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(BODY)
IMPATIENT = """
from speechfleet.cli.main import main
from speechfleet.gateway import stalls
stalls.BODY_SECONDS = 4
main()
"""


def test_stalled_bodies_give_up_their_places_and_a_slow_one_keeps_its_own(site):
    site.gateway(program=[sys.executable, "-c", IMPATIENT])
    with ExitStack() as stack:
        slow, *stalled = (
            stack.enter_context(socket.create_connection(("127.0.0.1", site.port), 30))
            for _ in range(MAX_CALLS)
        )
        for each in (slow, *stalled):
            each.sendall(HEAD + BODY[:1])
        for byte in BODY[1:]:
            time.sleep(0.2)  # Slow in all, and never stalled.
            slow.sendall(bytes([byte]))
        assert slow.recv(12)[-3:] == b"202"
        assert {each.recv(12)[-3:] for each in stalled} == {b"408"}
        assert site.http.post("/v1/jobs", content=BODY).status_code == 202
    assert "Traceback" not in site.log("gateway")


def test_dictation_that_is_far_ahead_and_disconnects_loses_its_job_and_its_hold(site):
    site.gateway()
    client = ClientProtocol(parse_uri(f"ws://127.0.0.1:{site.port}/v1/audio/stream"))
    sound = (np.append(media.speech(), media.silence(1)) * 32_767).astype("<i2").tobytes()
    with socket.create_connection(("127.0.0.1", site.port), 30) as connection:
        client.send_request(client.connect())
        connection.sendall(b"".join(client.data_to_send()))
        client.receive_data(connection.recv(4096))

        def send_for_ever():
            while True:
                client.send_binary(sound)
                connection.sendall(b"".join(client.data_to_send()))

        connection.settimeout(2)
        with pytest.raises(TimeoutError):
            send_for_ever()
        until(lambda: site.fleet.jobs() and site.fleet.status().holds == ["asr"])
    until(lambda: not (site.fleet.jobs() or site.fleet.status().holds), 20)
    assert "Traceback" not in site.log("gateway")


@pytest.mark.slow
def test_retry_of_openais_client_finds_the_job_that_it_began(site, sample):
    site.gateway()
    with openai.OpenAI(base_url=f"{site.base}/v1", api_key="any", max_retries=0, timeout=3) as api:
        with pytest.raises(openai.APITimeoutError):
            api.audio.transcriptions.create(file=sample, model="asr", language="de")
        site.start("worker", log="w1", env={"SPEECHFLEET_THREADS": "1"})
        waited = api.with_options(max_retries=30, timeout=1.5).audio.transcriptions.with_raw_response
        reply = waited.create(file=sample, model="asr", language="en")
    assert (words(reply.parse().text), reply.retries_taken > 0) == (words(media.TEXT), True)
    assert [job.id for job in site.fleet.jobs()][:-1] == [reply.headers["x-request-id"]]
    assert site.fleet.jobs()[0].tries == 1


def test_job_of_openais_client_is_cancelled_if_no_retry_comes(site, sample):
    site.gateway()
    with (
        openai.OpenAI(base_url=f"{site.base}/v1", api_key="any", max_retries=1, timeout=3) as api,
        pytest.raises(openai.APITimeoutError),
    ):
        api.audio.transcriptions.create(file=sample, model="asr")
    until(lambda: [job.state for job in site.fleet.jobs()] == ["cancelled"])
