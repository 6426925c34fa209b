"""OpenAI's Realtime API, with the official client and with Pipecat's service."""

import base64
import json
from difflib import SequenceMatcher
from functools import partial

import openai
import pytest
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from rig import media, until, words
from rig.site import UNITS, Site
from rig.talk import pcm, run_agent

EVENTS = TypeAdapter(RealtimeServerEvent)
FIRST, SECOND = words(media.FIRST), words(media.SECOND)
MANUAL = {"turn_detection": None}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("realtime")) as site:
        site.first = site.worker()
        site.gateway()
        yield site


audio = partial(pcm, rate=24_000)


class Talk:
    def __init__(self, connection):
        self.connection, self.events = connection, []

    def update(self, **given):
        self.connection.session.update(session={"type": "transcription", "audio": {"input": given}})
        return self.until("updated", "error")

    def say(self, audio):
        for at in range(0, len(audio), 4_801):
            self.connection.input_audio_buffer.append(audio=base64.b64encode(audio[at : at + 4_801]).decode())

    def until(self, *kinds):
        """Read up to an event of one of these types, validating every event against OpenAI's own types."""
        while True:
            event = json.loads(self.connection.recv_bytes())
            EVENTS.validate_python(event)
            self.events.append(event)
            if (kind := event["type"].rpartition(".")[2]) in kinds:
                return event
            assert kind not in ("error", "failed"), event

    def completed(self):
        event = self.until("completed")
        own = [each for each in self.events if each.get("item_id") == event["item_id"]]
        # Deltas are never revised, so they may keep a word that the final transcript has corrected.
        deltas = "".join(each.get("delta", "") for each in own)
        assert SequenceMatcher(None, words(deltas), words(event["transcript"])).ratio() > 0.8
        return event

    def kinds(self):
        return list(dict.fromkeys(each["type"].rpartition(".")[2] for each in self.events))


@pytest.fixture
def api(site):
    with openai.OpenAI(base_url=f"{site.base}/v1", api_key="any") as api:
        yield api


@pytest.fixture
def talk(api):
    with api.realtime.connect(extra_query={"intent": "transcription"}) as connection:
        talk = Talk(connection)
        talk.until("created")
        yield talk


def test_server_finds_the_turns_and_completes_them_in_order(talk):
    updated = talk.update(
        transcription={"model": "gpt-4o-transcribe"}, noise_reduction={"type": "near_field"}
    )
    assert [each["message"][:15] for each in updated["warnings"]] == ["noise_reduction"]
    talk.say(audio(1, media.FIRST, 1, media.SECOND, 1))
    first, second = talk.completed(), talk.completed()
    assert [words(each["transcript"]) for each in (first, second)] == [FIRST, SECOND]
    commits = [
        (each["previous_item_id"], each["item_id"]) for each in talk.events if "committed" in each["type"]
    ]
    assert commits == [(None, first["item_id"]), (first["item_id"], second["item_id"])]
    assert [each for each in talk.kinds() if each != "delta"][2:] == [
        "speech_started",
        "speech_stopped",
        "committed",
        "added",
        "done",
        "completed",
    ]
    stopped = next(each["audio_end_ms"] for each in talk.events if "audio_end_ms" in each)
    # The sentence's recording ends in about 0.3 s of silence.
    assert stopped == pytest.approx(1500 + len(media.sentence(media.FIRST)) / 16 - 300, abs=300)


def test_deltas_come_while_the_speaker_goes_on(talk):
    """The deltas come from partial transcripts or, if a busy machine sheds those, from the turn's first utterance."""
    talk.update(turn_detection={"type": "server_vad", "silence_duration_ms": 10_000})
    talk.say(audio(*[media.FIRST, 0.5, media.SECOND, 0.5] * 3))
    first = talk.until("delta")
    talk.connection.input_audio_buffer.commit()
    done = talk.completed()
    assert words(done["transcript"])[: len(FIRST)] == FIRST
    assert len(first["delta"]) < len(done["transcript"])


@pytest.mark.parametrize("format", ["audio/pcmu", "audio/pcma"])
def test_commit_ends_a_turn_of_g711_audio_and_clear_drops_one(talk, format):
    import audioop

    encode = {"audio/pcmu": audioop.lin2ulaw, "audio/pcma": audioop.lin2alaw}[format]
    talk.update(format={"type": format}, **MANUAL)
    talk.say(encode(audio(media.SECOND, rate=8_000), 2))
    talk.connection.input_audio_buffer.clear()
    talk.connection.input_audio_buffer.commit(event_id="mine")
    error = talk.until("error")["error"]
    assert error["code"] == "input_audio_buffer_commit_empty"
    assert error["event_id"] == "mine"
    talk.say(encode(audio(media.FIRST, 2, media.FIRST, rate=8_000), 2))
    talk.connection.input_audio_buffer.commit()
    transcribed = words(talk.completed()["transcript"])
    assert transcribed.count("market") == 2
    assert "station" not in transcribed
    assert "speech_started" not in talk.kinds()


def test_words_are_timed_in_the_stream_and_a_card_number_with_pauses_is_redacted_whole(talk):
    talk.update(transcription={"words": True, "redact": ["card"], "keywords": ["market"], "language": "en"})
    groups = [
        "My card number is four five three nine,",
        1,
        "one four eight eight,",
        1,
        "zero three four three,",
        1,
    ]
    talk.say(audio(5, *groups, "six four six seven.", 3))
    done = talk.completed()
    assert "[CARD]" in done["transcript"]
    assert not any(map(str.isdigit, done["transcript"]))
    assert [each["word"] for each in done["words"]] == done["transcript"].split()
    assert done["words"][0]["start"] == pytest.approx(5, abs=0.4)


def test_card_number_with_a_commit_at_each_pause_is_neither_sent_nor_stored(site, talk):
    talk.update(transcription={"redact": "all", "language": "en"}, **MANUAL)
    groups = [
        "My card number is four five three nine,",
        "one four eight eight,",
        "zero three four three,",
        "six four six seven.",
    ]
    for group in groups:
        talk.say(audio(0.2, group, 0.2))
        talk.connection.input_audio_buffer.commit()
    texts = [talk.completed()["transcript"] for _ in groups]
    until(lambda: not site.fleet.jobs(state="succeeded"))
    assert [words(text) for text in texts] == [words("My card number is card"), *[["card"]] * 3]


@pytest.mark.parametrize(
    "event",
    [
        {"session": {"audio": {"input": {"transcription": {"redact": ["cards"]}}}}},
        {"session": {"audio": {"input": {"transcription": {"redact": ["card"], "model": "asx"}}}}},
        {"session": {"audio": {"input": {"transcription": {"redaction": "all"}}}}},
        {"session": {"redact": ["all"]}},
        {"session": {}, "redact": "all"},
    ],
)
def test_refused_update_that_asks_for_redaction_closes_the_session(talk, event):
    talk.connection.send_raw(json.dumps({"type": "session.update", **event}))
    assert "the session is closed" in talk.until("error")["error"]["message"]
    with pytest.raises(ConnectionClosedError):
        talk.until("completed")


def test_only_an_empty_list_turns_the_urls_redaction_off(api):
    with api.realtime.connect(extra_query={"intent": "transcription", "redact": "card"}) as connection:
        talk = Talk(connection)
        for transcription, expected in [(None, "card"), ({"redact": None}, "card"), ({"redact": []}, [])]:
            shown = talk.update(transcription=transcription)["session"]["audio"]["input"]
            assert shown["transcription"]["redact"] == expected


def test_bad_events_get_errors_and_the_session_goes_on_unchanged(talk):
    deep = {"type": "session.update", "session": json.loads('{"a":' * 50 + "1" + "}" * 50)}
    for event, said in [
        ("[", "JSON object"),
        ({"type": "input_audio_buffer.append", "audio": "é"}, "base64"),
        ({"type": "input_audio_buffer.append"}, "base64"),
        ({"type": "x"}, "no event"),
        (deep, "must be an object"),
        ({"type": "response.create"}, "Speech-to-speech"),
        ({"type": "session.update", "session": {"type": "realtime"}}, "Speech-to-speech"),
        ({"type": "session.update", "session": {"turn_detection": None, "audio": {}}}, "belong in"),
    ]:
        talk.connection.send_raw(event if isinstance(event, str) else json.dumps(event))
        assert said in talk.until("error")["error"]["message"]
    for given in ({"model": "asx"}, {"model": "tts"}, {"language": "Klingon"}, 3):
        assert talk.update(transcription=given)["type"] == "error"
    assert talk.update(format={"type": "audio/opus"})["type"] == "error"
    talk.say(audio(media.FIRST, 1))
    assert words(talk.completed()["transcript"]) == FIRST


def test_update_changes_only_what_it_names(talk):
    talk.update(turn_detection={"type": "semantic_vad", "eagerness": "low"}, transcription={"redact": "all"})
    shown = talk.update(transcription={"language": "de"})["session"]["audio"]["input"]
    assert shown["turn_detection"]["eagerness"] == "low"
    assert shown["transcription"]["redact"] == "all"


def test_key_with_room_for_one_job_gets_every_text(tmp_path):
    with Site(tmp_path, tables=f'{UNITS}[gateway.keys.one]\nkey = "one"\nmax_active = 1') as site:
        site.gateway()
        with connect(f"ws://127.0.0.1:{site.port}/v1/audio/stream?api_key=one") as talk:
            talk.send(audio(media.FIRST, 1, media.SECOND, rate=16_000))
            talk.send('{"type": "end"}')
            until(site.fleet.jobs)
            site.worker()
            texts = [each["text"] for each in map(json.loads, talk) if each["type"] == "final"]
    assert list(map(words, texts)) == [FIRST, SECOND]


def test_speech_to_speech_model_is_refused_in_words(api):
    with api.realtime.connect(model="gpt-realtime") as connection:
        assert "only transcription sessions" in connection.recv().error.message


@pytest.mark.parametrize(
    "sign",
    [
        {"additional_headers": {"OpenAI-Beta": "realtime=v1"}},
        {"subprotocols": ["realtime", "openai-insecure-api-key.any", "openai-beta.realtime-v1"]},
    ],
)
def test_beta_version_of_the_protocol_works(site, sign):
    with connect(f"ws://127.0.0.1:{site.port}/v1/realtime", **sign) as ws:
        given = {"input_audio_format": "g711_ulaw", "turn_detection": None}
        ws.send(json.dumps({"type": "transcription_session.update", "session": given}))
        ws.send(json.dumps({"type": "input_audio_buffer.append", "audio": "////" * 400}))
        ws.send(json.dumps({"type": "input_audio_buffer.commit"}))
        events = [json.loads(ws.recv(60)) for _ in range(5)]
    assert [each["type"] for each in events] == [
        "transcription_session.created",
        "transcription_session.updated",
        "input_audio_buffer.committed",
        "conversation.item.created",
        "conversation.item.input_audio_transcription.completed",
    ]
    assert events[1]["session"].items() >= given.items()


def test_session_that_is_opened_for_a_model_with_no_turn_detection_has_none(api):
    with api.realtime.connect(model="gpt-live-transcribe") as connection:
        assert Talk(connection).until("created")["session"]["audio"]["input"]["turn_detection"] is None


def test_commit_after_a_turn_that_was_detected_unasked_makes_no_empty_item(talk):
    talk.update(transcription={"model": "gpt-realtime-whisper"})
    for sentence in (media.FIRST, media.SECOND):
        talk.say(audio(sentence, 1))
        talk.connection.input_audio_buffer.commit()
    assert [words(talk.completed()["transcript"]) for _ in range(2)] == [FIRST, SECOND]


@pytest.mark.parametrize("turns", ["local", "server"])
def test_pipecat_gets_its_transcripts(site, turns):
    url = f"ws://127.0.0.1:{site.port}/v1/realtime"
    assert words(run_agent("voice_agent.py", "openai", url, turns, audio=pcm(media.FIRST, 1))) == FIRST


@pytest.mark.parametrize("model", ["gpt-realtime-whisper", "gpt-4o-transcribe"])
def test_livekit_gets_each_turn_once(site, model):
    speech = pcm(media.FIRST, 1.5, media.SECOND, 1.5)
    printed = run_agent("livekit_agent.py", "openai", f"{site.base}/v1", model, audio=speech)
    events = [json.loads(each) for each in printed.splitlines()]
    finals = [each["text"] for each in events if each["type"] == "final_transcript"]
    assert words(" ".join(finals)) == FIRST + SECOND
    # LiveKit drops an empty transcript, but reports the usage of every completed turn.
    assert sum(each["type"] == "recognition_usage" for each in events) == len(finals)


def test_no_utterance_is_lost_when_its_worker_is_killed(site, talk):
    talk.say(audio(*[media.FIRST, 1, media.SECOND, 1] * 4))
    transcribed = [talk.completed()]
    site.kill(site.first)
    site.worker("w2")
    transcribed += [talk.completed() for _ in range(7)]
    assert [words(each["transcript"]) for each in transcribed] == [FIRST, SECOND] * 4
    talk.connection.close()
    until(lambda: not site.fleet.status().holds)
