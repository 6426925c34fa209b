"""The transcription and translation routes, through OpenAI's own client."""

import base64
import re

import numpy as np
import openai
import pytest

from rig import media, until, words

TEXT = words(media.TEXT)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_transcription_has_each_of_openais_formats(api, sample):
    def ask(format, **options):
        return api.audio.transcriptions.create(
            file=sample, model="whisper-1", response_format=format, **options
        )

    plain, verbose = (
        ask("json"),
        ask("verbose_json", timestamp_granularities=["word", "segment"], language="en"),
    )
    assert (
        words(plain.text)
        == words(ask("text"))
        == words(" ".join(each.word for each in verbose.words))
        == TEXT
    )
    assert verbose.language == "english"
    assert verbose.duration == pytest.approx(len(media.speech()) / media.RATE, 0.01)
    assert 0 <= verbose.segments[0].start < verbose.words[-1].start < verbose.segments[-1].end
    assert re.match(r"1\n00:00:00,\d+ --> ", ask("srt"))
    assert ask("vtt").startswith("WEBVTT\n\n00:00:00.")
    translated = api.audio.translations.create(file=sample, model="asr", response_format="verbose_json")
    assert translated.task == "translate"
    assert words(translated.text)[:3] == TEXT[:3]


def test_streamed_and_diarized_text_names_an_enrolled_voice(api, front, sample):
    voice = api.audio.voices.create(name="Ann <b>", audio_sample=sample, consent="given")
    assert {"id": "Ann <b>", "name": "Ann <b>"} in front.http.get("/v1/audio/voices").json()["voices"]
    options = {
        "model": "gpt-4o-transcribe-diarize",
        "response_format": "diarized_json",
        "known_speaker_names": [voice.id],
    }
    whole = api.audio.transcriptions.create(file=sample, chunking_strategy="auto", **options)
    *events, done = api.audio.transcriptions.create(file=sample, stream=True, **options)
    assert "".join(getattr(each, "delta", "") for each in events) == done.text == whole.text
    assert {each.speaker for each in [*whole.segments, *events[1::2]]} == {"Ann <b>"}
    assert [front.http.delete("/v1/audio/voices/ann <B>").status_code for _ in range(2)] == [200, 404]


def test_verbose_json_has_the_models_own_scores(api, front, sample, tmp_path):
    noisy = media.save(
        tmp_path / "a.wav", media.speech() + 0.1 * np.random.default_rng(0).normal(size=len(media.speech()))
    )
    clear, unclear = (
        api.audio.transcriptions.create(file=each, model="asr", response_format="verbose_json").segments[0]
        for each in (sample, noisy)
    )
    # Noise needn't lower the score of words that are still recognised, but it does change the score.
    assert clear.avg_logprob != unclear.avg_logprob
    assert max(clear.avg_logprob, unclear.avg_logprob) < 0
    assert 0 < clear.no_speech_prob < 0.5
    assert "avg_logprob" not in front.fleet.transcribe(sample).result(60).model_dump_json()


def test_speaker_is_named_by_a_reference_that_comes_with_the_request_and_then_goes(api, front, sample):
    before = set(front.data.glob("storage/outputs/*"))
    options = {
        "model": "gpt-4o-transcribe-diarize",
        "response_format": "diarized_json",
        "known_speaker_names": ["agent"],
    }
    url = f"data:audio/wav;base64,{base64.b64encode(sample.read_bytes()).decode()}"
    transcribed = api.audio.transcriptions.create(file=sample, known_speaker_references=[url], **options)
    assert {each.speaker for each in transcribed.segments} == {"agent"}
    until(lambda: set(front.data.glob("storage/outputs/*")) <= before)
    for wrong in ([url, url], ["/etc/hosts"], ["data:audio/wav;base64,bm8="]):
        with pytest.raises(openai.BadRequestError):
            api.audio.transcriptions.create(file=sample, known_speaker_references=wrong, **options)
