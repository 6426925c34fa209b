"""`speechfleet wyoming`, with the protocol's own client, used as Home Assistant uses it."""

import asyncio
import socket

import numpy as np
import psutil
import pytest
from wyoming.asr import Transcribe, Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncTcpClient
from wyoming.event import Event
from wyoming.info import Describe, Info
from wyoming.tts import Synthesize, SynthesizeChunk, SynthesizeStart, SynthesizeStop, SynthesizeVoice

from rig import media, until, words
from rig.site import UNITS, Site, free_port
from rig.units import steady_voices
from speechfleet.contract.kinds import PARAKEET_V3_LANGUAGES, describe_units
from speechfleet.contract.settings import Settings
from speechfleet.gateway.wyoming.info import describe_fleet


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    tables = f'{UNITS}[units.tts]\nmodel = "{steady_voices()}"'
    with Site(tmp_path_factory.mktemp("wyoming"), tables=tables) as site:
        site.start("worker", "--name", "w1", "--units", "asr,tts", log="w1")
        site.port = free_port()
        site.server = site.start("wyoming", "--port", str(site.port), log="wyoming")
        until(lambda: "Wyoming is at" in site.log("wyoming"), 60)
        yield site


def ask(site, *script):
    """Send the script's events in order. A string in the script means: read up to an event of that type."""

    async def run():
        got = []
        async with AsyncTcpClient("127.0.0.1", site.port) as client, asyncio.timeout(120):
            for step in script:
                if not isinstance(step, str):
                    await client.write_event(step if isinstance(step, Event) else step.event())
                    continue
                while event := await client.read_event():
                    got.append(event)
                    if event.type == step:
                        break
        return got

    return asyncio.run(run())


def spoken(audio, rate=16_000, channels=1):
    chunks = [AudioChunk(rate, 2, channels, audio[at : at + 2048]) for at in range(0, len(audio), 2048)]
    return [AudioStart(rate, 2, channels), *chunks, AudioStop()]


def transcribe(site, events):
    audio = b"".join(each.payload for each in events if each.type == "audio-chunk")
    (answer,) = ask(site, *spoken(audio, AudioStart.from_event(events[0]).rate), "transcript")
    return words(Transcript.from_event(answer).text)


def test_only_the_languages_of_the_default_unit_are_offered():
    info = describe_fleet(describe_units(Settings().units), [], "asr-parakeet")
    models = info.asr[0].models
    assert models[0].name == "asr-parakeet"
    assert {code for model in models for code in model.languages} == set(PARAKEET_V3_LANGUAGES)


def test_it_describes_the_fleet_and_listens_only_on_loopback(site):
    info = Info.from_event(*ask(site, Describe(), "info"))
    voices = {each.name: each.languages for each in info.tts[0].voices}
    assert voices["en_US-john-medium"] == ["en_US"]
    assert voices["bf_emma"] == ["en_GB"]
    assert voices["ef_dora"] == ["es"]
    assert info.asr[0].models[0].name == "asr"
    assert "de" in info.asr[0].models[0].languages
    assert info.tts[0].supports_synthesize_streaming
    listening = [
        each for each in psutil.Process(site.server.pid).net_connections() if each.status == "LISTEN"
    ]
    assert [each.laddr.ip for each in listening] == ["127.0.0.1"]


def test_one_connection_transcribes_mono_stereo_and_nothing(site):
    samples = (media.speech() * 32_767).astype("<i2")
    answers = ask(
        site,
        *(
            Transcribe(language="en-US", transcript_names=["x" * 201]),
            *spoken(samples.tobytes()),
            "transcript",
        ),
        *(Transcribe(), *spoken(np.repeat(samples // 2, 2).tobytes(), channels=2), "transcript"),
        *(Transcribe(), *spoken(b""), "transcript"),
    )
    texts = [words(Transcript.from_event(each).text) for each in answers]
    assert texts == [words(media.TEXT)] * 2 + [[]]
    assert answers[0].data["language"] == "en"


def test_speech_comes_whole_or_sentence_by_sentence_while_the_text_is_still_sent(site):
    whole = ask(site, Synthesize(media.FIRST, SynthesizeVoice(language="en")), "audio-stop")
    assert {"weather", "market"} <= set(transcribe(site, whole))
    text, cut = f"{media.FIRST} {media.SECOND}", len(media.FIRST) + 9
    streamed = ask(
        site,
        *(
            SynthesizeStart(SynthesizeVoice("en_US-ljspeech-medium")),
            SynthesizeChunk(text[:cut]),
            "audio-chunk",
        ),
        *(SynthesizeChunk(text[cut:]), Synthesize(text), SynthesizeStop(), "synthesize-stopped"),
    )
    assert [each.type for each in streamed if each.type != "audio-chunk"] == [
        "audio-start",
        "audio-stop",
        "synthesize-stopped",
    ]
    assert [transcribe(site, streamed).count(each) for each in ("market", "station")] == [1, 1]


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ([Transcribe(name="asx"), *spoken(bytes(2**20))], "unknown_unit"),
        (spoken(bytes(99), rate=1), "invalid_request"),
        (spoken(bytes(98), rate=16_000.5), "invalid_request"),
        (spoken(bytes(99), channels=2), "invalid_request"),
        ([Event("synthesize", {})], "invalid_request"),
        ([Synthesize("Hello", SynthesizeVoice("nobody"))], "unknown_voice"),
        ([Synthesize("Hello", SynthesizeVoice(language="fi"))], "unknown_voice"),
    ],
)
def test_request_that_fails_gets_an_error_and_then_the_connection_ends(site, script, code):
    assert [(each.type, each.data["code"]) for each in ask(site, *script, "never")] == [("error", code)]


@pytest.mark.parametrize(
    "line", [b"GET / HTTP/1.1", b"[]", b'{"type": "audio-chunk", "payload_length": 9999999999}']
)
def test_what_is_no_event_ends_its_connection_only(site, line):
    with socket.create_connection(("127.0.0.1", site.port), 30) as connection:
        connection.sendall(line + b"\n")
        assert connection.recv(1) == b""
    assert ask(site, Describe(), "info")[0].type == "info"
    assert "Traceback" not in site.log("wyoming")


def test_disconnecting_cancels_the_job(site):
    with socket.create_connection(("127.0.0.1", site.port), 30) as connection:
        connection.sendall(b'{"type": "synthesize", "data": {"text": "Hi", "voice": {"name": "af_heart"}}}\n')
        until(lambda: site.fleet.jobs(unit="tts-kokoro"))
    until(lambda: site.fleet.jobs(unit="tts-kokoro")[0].state == "cancelled")
