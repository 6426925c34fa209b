"""The speech route and the lists of models, through OpenAI's own client."""

import base64
import io
import json

import numpy as np
import pytest

from rig import media, words
from rig.kokoro import kokoro_voices
from rig.site import UNITS, Site

TEXT = words(media.TEXT)


@pytest.mark.parametrize("format", ["mp3", "opus", "aac", "flac", "wav", "pcm"])
def test_speech_streams_in_each_format_and_punctuation_alone_is_silence(api, front, format):
    def audio(text):
        create = api.audio.speech.with_streaming_response.create
        with create(model="tts-1", voice="alloy", input=text, response_format=format) as response:
            data = response.read()
        if format == "pcm":
            return np.frombuffer(data, "<i2") / 32_768, 24_000
        return media.decode(io.BytesIO(data))

    said, rate = audio("Good morning. Hello.")
    silent, silent_rate = audio(" ...!? ")
    assert len(said) / rate == pytest.approx(
        front.fleet.job(front.fleet.jobs()[0].id).result().duration, abs=0.08
    )
    assert np.abs(said).max() > 0.5
    assert np.abs(silent).max() < 1e-4
    assert 0.1 < len(silent) / silent_rate < 0.3


def test_speech_as_events_is_intelligible_and_models_are_listed(api, front):
    asked = {"model": "tts", "voice": {"id": "en_US-ljspeech-medium"}, "response_format": "wav"}
    lines = api.audio.speech.create(input=media.TEXT, stream_format="sse", **asked).text.split("\n\n")[:-1]
    *deltas, done = (json.loads(line.removeprefix("data: ")) for line in lines)
    audio = b"".join(base64.b64decode(each["audio"]) for each in deltas)
    transcribed = api.audio.transcriptions.create(file=("a.wav", audio), model="asr")
    assert words(transcribed.text) == TEXT
    assert done["type"] == "speech.audio.done"
    assert front.http.get("/v1/audio/models").json() == {
        "models": [{"id": "clone"}, {"id": "tts"}, {"id": "tts-kokoro"}]
    }
    assert {"asr", "echo"} <= {each.id for each in api.models.list()}
    assert api.models.retrieve("whisper-1").kind == "whisper"


SPANISH = "Buenos días, esta noche hará mucho frío en toda la ciudad."


def test_openais_voice_name_gets_a_voice_of_the_texts_language(tmp_path):
    tables = f'{UNITS}[units.tts-kokoro]\nvoices_dir = "{kokoro_voices()}"'
    with Site(tmp_path, tables=tables) as site:
        site.worker()
        site.gateway()

        def speak(**fields):
            reply = site.http.post("/v1/audio/speech", json={"model": "tts-1", **fields}, timeout=200)
            result = site.fleet.job(reply.headers["x-request-id"]).result(100)
            return result.voice, reply.headers.get("x-speechfleet-warnings")

        assert speak(input=SPANISH, voice="alloy") == ("ef_dora", None)
        assert speak(input=SPANISH, voice="onyx") == ("em_alex", None)
        assert speak(input=SPANISH, voice="af_heart") == ("af_heart", "other_language")
        assert (
            speak(input="Guten Morgen, heute Nacht wird es sehr kalt.", voice="alloy")[1] == "other_language"
        )
        ssml = '<speak xml:lang="fr-FR">Oui.</speak>'
        assert site.fleet.speak(ssml, markup="ssml").result(100).voice == "ff_siwis"
        named = site.fleet.speak(ssml, markup="ssml", voice="af_heart").result(100)
        assert [each.code for each in named.warnings] == ["markup_ignored"]
