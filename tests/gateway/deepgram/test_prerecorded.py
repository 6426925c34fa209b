"""`POST /v1/listen`, with Deepgram's own client and LiveKit's plugin."""

import audioop
import hashlib
import json
import shutil

import numpy as np
import pytest
from deepgram.core.api_error import ApiError
from deepgram.types import ListenV1Response
from standardwebhooks import Webhook

from rig import media, until, words
from rig.receiver import SECRET
from rig.talk import LINES, dialogue, pcm, run_agent
from speechfleet.contract.results import Segment, Transcript, Word
from speechfleet.gateway.deepgram.response import ResponseOptions, response_json

FIRST, SECOND = words(media.FIRST), words(media.SECOND)
CARD = (
    "My card number is four five three nine, one four eight eight, zero three four three, six four six seven."
)


def best(response, channel=0):
    ListenV1Response.model_validate(response.dict())  # The client itself doesn't validate what it gets.
    return response.results.channels[channel].alternatives[0]


def refusal(call, **options):
    with pytest.raises(ApiError) as caught:
        call(**options)
    assert {"err_code", "err_msg", "request_id"} <= caught.value.body.keys()
    return caught.value.status_code, caught.value.body["err_msg"]


def test_file_gives_timed_words_and_is_the_keys_own_job(teams, deepgram, sample):
    response = deepgram().media.transcribe_file(
        request=sample.read_bytes(), model="nova-3", detect_language=True, tag="t", extra=["ticket:7"]
    )
    alternative = best(response)
    assert alternative.transcript == " ".join(FIRST + SECOND)
    assert [word.word for word in alternative.words] == FIRST + SECOND
    assert 0 <= alternative.words[0].start < alternative.words[-1].end <= response.metadata.duration
    assert 0.5 < alternative.confidence <= 1
    assert response.results.channels[0].detected_language == "en"
    metadata = response.metadata.dict()
    assert metadata["sha256"] == hashlib.sha256(sample.read_bytes()).hexdigest()
    assert (metadata["tags"], metadata["extra"]) == (["t"], {"ticket": "7"})
    assert "warnings" not in metadata
    assert teams.fleet.job(metadata["request_id"]).info().owner == "team"
    assert sum(row["audio_seconds"] for row in teams.http.get("/v1/usage").json()["usage"]) > 5


def test_options_reach_the_job_and_those_with_no_effect_are_named(teams, deepgram, sample):
    response = deepgram().media.transcribe_file(
        request=sample.read_bytes(),
        language="en-US",
        punctuate=True,
        keyterm=["the market", "Smith, John"],
        keywords=["station:2", "nation:-5"],
        sentiment=True,
        summarize="v2",
        numerals=False,
        redact_usage=True,
    )
    assert best(response).transcript.startswith("The weather")
    named = {each["parameter"] for each in response.metadata.warnings}
    assert named == {"keywords", "sentiment", "summarize"}
    spec = json.loads(teams.redis.hget(f"speechfleet:job:{response.metadata.request_id}", "order"))
    assert spec["fields"]["keywords"] == ["the market", "Smith, John", "station"]
    assert spec["fields"]["language"] == "en"


def test_speakers_are_numbered_in_words_utterances_and_paragraphs(deepgram, tmp_path):
    dialogue(tmp_path / "talk.wav", gap=1)
    response = deepgram().media.transcribe_file(
        request=(tmp_path / "talk.wav").read_bytes(), diarize=True, utterances=True, paragraphs=True
    )
    alternative = best(response)
    assert [each.speaker for each in response.results.utterances] == [0, 1, 0, 1]
    assert [each.speaker for each in alternative.paragraphs.paragraphs] == [0, 1, 0, 1]
    assert words(response.results.utterances[1].transcript)[:5] == words(LINES[1][1])[:5]
    assert alternative.paragraphs.transcript.startswith("\nSpeaker 0: Good morning")
    assert sum(each.num_words for each in alternative.paragraphs.paragraphs) == len(alternative.words)


def test_multichannel_gives_each_channel_even_a_silent_one(deepgram, tmp_path):
    first, second = media.sentence(media.FIRST), media.sentence(media.SECOND)
    left, right = np.append(first, 0 * second), np.append(0 * first, second)
    for channels, expected in [((left, right), [FIRST, SECOND]), ((left, 0 * right), [FIRST, []])]:
        audio = media.save(tmp_path / "call.wav", *channels).read_bytes()
        response = deepgram().media.transcribe_file(request=audio, multichannel=True, utterances=True)
        assert [words(best(response, number).transcript) for number in (0, 1)] == expected
        assert {each.channel for each in response.results.utterances} == {0, bool(expected[1])}


def test_raw_samples_are_read_by_their_encoding_but_a_file_by_its_header(deepgram, sample):
    telephone = audioop.lin2ulaw(pcm(media.FIRST, rate=8_000), 2)
    # The long silence takes the upload past the size that stays in memory.
    for body, encoding, rate, expected in [
        (telephone, "mulaw", 8_000, FIRST),
        (pcm(media.SECOND, 15, rate=48_000), "linear16", 48_000, SECOND),
        (sample.read_bytes(), "linear16", 8_000, FIRST + SECOND),
    ]:
        options = {"additional_query_parameters": {"sample_rate": rate}}
        response = deepgram().media.transcribe_file(request=body, encoding=encoding, request_options=options)
        assert words(best(response).transcript)[-3:] == expected[-3:]
        assert "warnings" not in response.metadata.dict()


@pytest.mark.parametrize(
    ("redact", "said", "label"),
    [("pci&redact=ssn", CARD, "[CARD]"), ("numbers", "I am in room three hundred and twelve.", "[NUMBERS]")],
)
def test_redaction_leaves_no_digit_anywhere_in_the_response(teams, redact, said, label):
    query = f"encoding=linear16&sample_rate=16000&redact={redact}&utterances=true&paragraphs=true"
    results = teams.http.post(f"/v1/listen?{query}", content=pcm(said)).json()["results"]
    texts = []
    json.loads(json.dumps(results), object_hook=lambda each: texts.extend(each.items()))
    texts = [value for name, value in texts if isinstance(value, str) and name != "id"]
    assert label in texts
    assert not any(map(str.isdigit, "".join(texts)))


@pytest.mark.parametrize(
    "query",
    [
        "redact=phi",
        "redact=pci,location",
        "redact=phi&redact=false",
        "redact_pii=true",
        "redact[0]=pci",
        "redact_pii=true&redact_pii=false",
    ],
)
def test_redaction_that_the_fleet_cannot_do_is_refused(teams, sample, query):
    reply = teams.http.post(f"/v1/listen?{query}", content=sample.read_bytes())
    assert reply.status_code == 400
    assert "redact" in reply.json()["err_msg"]


def test_url_must_lie_under_the_keys_roots(teams, deepgram, sample):
    (teams.served / "team").mkdir()
    for folder in ("", "team"):
        shutil.copy(sample, teams.served / folder / "a.wav")
    url = f"{teams.files_url}/team/a.wav"
    assert words(best(deepgram().media.transcribe_url(url=url, redact="pci")).transcript) == FIRST + SECOND
    for key, outside in [("team", f"{teams.files_url}/a.wav"), ("team", str(sample)), ("one", url)]:
        status, message = refusal(deepgram(key).media.transcribe_url, url=outside)
        assert (status, "input_roots" in message) == (400, True)
    assert teams.http.post("/v1/listen", json={"url": url, "redact": "pci"}).status_code == 400


def test_callback_gets_the_signed_response_or_the_error(teams, deepgram, sample):
    receiver = teams.receiver
    send = deepgram().media.transcribe_file
    good = send(request=sample.read_bytes(), callback=receiver.url, utterances=True, topics=True)
    until(lambda: receiver.events, 90)
    bad = send(request=b"no sound", callback=receiver.url, callback_method="PUT")
    until(lambda: len(receiver.events) == 2)
    done, failed = (Webhook(SECRET.encode()).verify(*each) for each in receiver.requests)
    assert words(best(ListenV1Response.model_validate(done)).transcript) == FIRST + SECOND
    assert done["metadata"]["request_id"] == good.request_id
    assert done["metadata"]["warnings"][0]["parameter"] == "topics"
    assert done["results"]["utterances"]
    assert (failed["request_id"], failed["details"]) == (bad.request_id, "bad_audio")
    assert receiver.methods == ["POST", "PUT"]
    status, message = refusal(deepgram("one").media.transcribe_file, request=b"x", callback=receiver.url)
    assert (status, "webhook_prefixes" in message) == (400, True)


@pytest.mark.parametrize(
    ("key", "options", "status"),
    [
        ("wrong", {"request": b"x"}, 401),
        ("team", {"request": b""}, 400),
        ("team", {"request": b"no sound"}, 400),
        ("team", {"request": b"x", "language": "Klingon"}, 400),
        ("team", {"request": b"x", "model": "asx"}, 404),
        ("team", {"request": bytes(3_000_001)}, 413),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_errors_have_deepgrams_shape(deepgram, key, options, status):
    assert refusal(deepgram(key).media.transcribe_file, **options)[0] == status


def test_words_keep_their_signs_and_a_script_without_spaces_gets_none():
    def transcript_of(*texts):
        timed = [Word(word=text, start=at, end=at + 1) for at, text in enumerate(texts)]
        segments = [Segment(start=0, end=len(texts), text=" ".join(texts), words=timed)]
        body = response_json(Transcript(text="", segments=segments), "id", ResponseOptions())
        return body["results"]["channels"][0]["alternatives"][0]["transcript"]

    assert transcript_of("¿It's", "$4.50,", "5%", "[CARD].", "हिंदी।") == "it's $4.50 5% [CARD] हिंदी"
    assert transcript_of("你", "好。") == "你好"


def test_livekit_recognizes_a_recording(teams):
    printed = run_agent(
        "livekit_agent.py", "deepgram", f"{teams.base}/v1/listen", "recognize", audio=pcm(media.FIRST)
    )
    assert words(json.loads(printed)["text"]) == FIRST
