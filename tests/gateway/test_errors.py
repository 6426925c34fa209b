"""Errors, as OpenAI's own client reads them."""

import openai
import pytest


def test_errors_have_openais_shapes(api, front, sample):
    listen, speak = api.audio.transcriptions.create, api.audio.speech.create
    for call, kind, code in [
        (lambda: listen(file=("a.mp3", b"no sound"), model="asr"), openai.BadRequestError, "bad_audio"),
        (
            lambda: listen(file=("a.mp3", b"no"), model="asr", stream=True),
            openai.BadRequestError,
            "bad_audio",
        ),
        (lambda: listen(file=sample, model="asx"), openai.NotFoundError, "unknown_unit"),
        (
            lambda: listen(file=sample, model="asr", response_format="doc"),
            openai.BadRequestError,
            "invalid_request",
        ),
        (lambda: speak(model="tts-1", voice="nobody", input="Hi"), openai.BadRequestError, "unknown_voice"),
        (lambda: speak(model="tts-1", voice="alloy", input=""), openai.BadRequestError, "invalid_request"),
        (api.with_options(api_key="wrong").models.list, openai.AuthenticationError, "invalid_api_key"),
    ]:
        with pytest.raises(kind) as caught:
            call()
        assert caught.value.code == code
        assert caught.value.type == "invalid_request_error"
    assert front.http.get("/nowhere").json()["error"]["message"] == "Not Found."
