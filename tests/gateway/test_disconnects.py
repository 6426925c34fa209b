"""Callers that stall or disconnect, and a gateway that stops while they wait."""

import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import numpy as np
import pytest
from websockets.client import ClientProtocol
from websockets.uri import parse_uri

from rig import media, until
from speechfleet.gateway.calls import MAX_CALLS

BODY = b'{"task": "call", "unit": "echo"}'
HEAD = b"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(BODY)
IMPATIENT = """
from speechfleet.cli.main import main
from speechfleet.gateway import disconnects
disconnects.READ_TIMEOUT_SECONDS = 4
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
            time.sleep(0.2)  # The whole body takes longer than the read timeout, but no gap does.
            slow.sendall(bytes([byte]))
        assert slow.recv(12)[-3:] == b"202"
        assert {each.recv(12)[-3:] for each in stalled} == {b"408"}
        assert site.http.post("/v1/jobs", content=BODY).status_code == 202
    assert "Traceback" not in site.log("gateway")


def test_dictation_that_is_far_ahead_and_disconnects_loses_its_job_and_its_hold(site):
    site.gateway()
    client = ClientProtocol(parse_uri(f"ws://127.0.0.1:{site.port}/v1/audio/stream"))
    audio = (np.append(media.speech(), media.silence(1)) * 32_767).astype("<i2").tobytes()
    with socket.create_connection(("127.0.0.1", site.port), 30) as connection:
        client.send_request(client.connect())
        connection.sendall(b"".join(client.data_to_send()))
        client.receive_data(connection.recv(4096))

        def send_for_ever():
            while True:
                client.send_binary(audio)
                connection.sendall(b"".join(client.data_to_send()))

        connection.settimeout(2)
        with pytest.raises(TimeoutError):
            send_for_ever()
        until(lambda: site.fleet.jobs() and site.fleet.status().holds == ["asr"])
    until(lambda: not (site.fleet.jobs() or site.fleet.status().holds), 20)
    assert "Traceback" not in site.log("gateway")


@pytest.mark.parametrize("stream", ["false", "true"])
def test_caller_that_disconnects_cancels_its_job(front, sample, stream):
    form = {"data": {"model": "idle", "stream": stream}, "files": {"file": sample.read_bytes()}}
    with pytest.raises(httpx2.ReadTimeout):
        front.http.post("/v1/audio/transcriptions", timeout=1.5, **form)
    until(lambda: front.fleet.jobs(unit="idle") and not front.fleet.jobs(unit="idle", state="queued"), 5)


def test_caller_that_leaves_a_stream_of_speech_cancels_its_job(api, front):
    with api.audio.speech.with_streaming_response.create(
        model="tts", voice="nova", input="Go on. " * 500
    ) as response:
        assert next(response.iter_bytes())
    until(lambda: front.fleet.job(response.headers["x-request-id"]).state == "cancelled", 10)


def test_gateway_that_is_stopped_answers_503_and_cancels_the_jobs_that_it_waited_for(site):
    process = site.gateway()
    with ThreadPoolExecutor() as callers:
        reply = callers.submit(site.http.post, "/v1/audio/speech", json={"input": "Hi", "speed": None})
        until(site.fleet.jobs)
        process.terminate()
    assert reply.result().status_code == 503
    assert process.wait(30) == 0
    assert site.fleet.jobs()[0].state == "cancelled"
    assert "Traceback" not in site.log("gateway")
