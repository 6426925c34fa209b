"""The speech route and the lists of models, through OpenAI's own client."""

import base64
import io
import json

import numpy as np
import pytest

from rig import media, words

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
