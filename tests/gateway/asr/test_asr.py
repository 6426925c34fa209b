"""`/asr` and `/detect-language`, called with `requests` as Bazarr calls them."""

import re

import numpy as np
import pytest
import requests

from rig import media, until, words
from rig.talk import pcm

SPOKEN = words(media.TEXT)


@pytest.fixture
def post(front):
    """Bazarr has no setting for a key, so the key is the password in its URL."""
    key = front.http.headers["authorization"].split()[1]

    def post(path, audio, form=None, password=key, **query):
        url = f"http://bazarr:{password}@127.0.0.1:{front.port}{path}"
        with requests.Session() as session:
            session.trust_env = False
            return session.post(url, params=query, data=form, files={"audio_file": audio}, timeout=120)

    return post


def test_bazarr_gets_subtitles_for_raw_samples(front, post):
    # The silence takes the upload past the size that stays in memory.
    film = pcm(61, media.FIRST, 5, media.SECOND)
    query = {"task": "transcribe", "language": "en", "output": "srt", "video_file": "/films/A film.mkv"}
    reply = post("/asr", film, encode="false", **query)
    assert words(re.sub(r"(?m)^\d.*$", "", reply.text)) == SPOKEN
    assert re.match(r"1\n00:01:0[01],\d{3} --> ", reply.text)
    assert "x-speechfleet-warnings" not in reply.headers
    assert front.fleet.job(reply.headers["x-request-id"]).info().metadata == {
        "video_file": "/films/A film.mkv"
    }
    assert post("/asr", b"x", password="wrong").status_code == 401


def test_each_output_has_the_services_form(post, sample):
    audio = ("a b.wav", sample.read_bytes())
    text = post("/asr", audio)
    assert words(text.text) == SPOKEN
    assert text.headers["content-disposition"] == 'attachment; filename="a%20b.wav.txt"'
    assert post("/asr", audio, output="vtt").text.startswith("WEBVTT\n")
    body = post("/asr", audio, output="json", word_timestamps="true", initial_prompt="Weather.").json()
    assert (words(body["text"]), body["language"]) == (SPOKEN, "en")
    assert body["segments"][0]["avg_logprob"] < 0
    assert body["segments"][0]["words"][0].keys() == {"word", "start", "end", "probability"}
    header, *rows = (line.split("\t") for line in post("/asr", audio, output="tsv").text.splitlines())
    assert header == ["start", "end", "text"]
    assert int(rows[-1][1]) == pytest.approx(1000 * body["segments"][-1]["end"], abs=1000)


def test_options_with_no_effect_are_named_and_redaction_is_never_one_of_them(post):
    audio = pcm("Call me on four one five, five five five, zero one three two.")
    reply = post("/asr", audio, {"redact": "phone"}, encode="false", vad_filter="false", beam_size=5)
    assert "[PHONE]" in reply.text
    assert reply.headers["x-speechfleet-ignored"] == "vad_filter,beam_size"
    assert post("/asr", audio, encode="false", redact="phone").status_code == 400


@pytest.mark.parametrize(
    ("audio", "form", "query"),
    [
        (b"no sound", None, {}),
        (b"", None, {"encode": "false"}),
        (b"x", {"encode": "false"}, {}),
        (b"x", None, {"output": "docx"}),
        (b"x", None, {"language": "Klingon"}),
    ],
)
def test_bad_request_is_refused(post, audio, form, query):
    assert post("/asr", audio, form, **query).status_code == 400


def test_language_is_that_of_the_first_speech_however_late_and_silence_has_none(post):
    found = post("/detect-language", pcm(70, media.FIRST), encode="false").json()
    assert (found["language_code"], found["detected_language"]) == ("en", "english")
    assert found["confidence"] > 0.5
    assert post("/detect-language", pcm(5), encode="false").json()["language_code"] is None


@pytest.mark.slow
def test_detection_stops_early_in_a_long_recording_and_leaves_no_job(front, post, tmp_path):
    def transcribed_seconds():
        return sum(row.audio_seconds for row in front.fleet.usage())

    minute = media.save(
        tmp_path / "a.mp3", np.tile(media.speech(), 8), codec="mp3", options={"write_xing": "0"}
    )
    copies = 2_900_000 // minute.stat().st_size
    before = transcribed_seconds()
    reply = post("/detect-language", minute.read_bytes() * copies)
    assert reply.json()["language_code"] == "en"
    until(lambda: not [each for each in front.leftovers(reply.headers["x-request-id"]) if ":job:" in each])
    assert 0 < transcribed_seconds() - before < copies * 8 * len(media.speech()) / media.RATE / 2
