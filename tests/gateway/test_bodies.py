"""Uploads and their size limit."""

import numpy as np
import openai
import pytest

from rig import media, until, words

TEXT = words(media.TEXT)


def stored(front):
    return list(front.data.glob("storage/inputs/*/*"))


def test_large_upload_streams_to_storage_up_to_the_limit_and_leaves_nothing(api, front, send_raw, tmp_path):
    path = media.save(tmp_path / "a.wav", np.append(media.speech(), media.silence(40)))
    before, head = stored(front), "POST /v1/audio/transcriptions HTTP/1.1\nHost: a\nX-Api-Key: right-key\n"
    head += "Content-Type: multipart/form-data; boundary=b\nContent-Length: "
    assert words(api.audio.transcriptions.create(file=path, model="asr").text) == TEXT
    with pytest.raises(openai.NotFoundError):
        api.audio.transcriptions.create(file=path, model="asx")
    with send_raw(f"{head}{10**10}") as connection:
        assert connection.recv(12)[-3:] == b"413"
    start = b'--b\r\nContent-Disposition: form-data; name="file"; filename="../a.wav"\r\n\r\n'
    with send_raw(f"{head}{4_000_000}", start + bytes(2_000_000)):
        until(lambda: stored(front) != before)
    until(lambda: stored(front) == before, 5)
    with send_raw(f"{head}{4_000_000}", start + bytes(3_000_001)) as connection:
        assert connection.recv(12)[-3:] == b"413"
    until(lambda: stored(front) == before, 5)


def test_form_field_in_a_code_page_is_refused(front):
    form = {"task": (None, "speak"), "text": (None, "Grüße".encode("cp1252"))}
    response = front.http.post("/v1/jobs", files=form)
    assert response.status_code == 400
    assert "not valid UTF-8" in response.text
