"""`WS /v1/listen`, with Deepgram's own client and the plugins of Pipecat and LiveKit."""

import audioop
import json
from itertools import pairwise

import numpy as np
import pytest
from deepgram.listen.v1.types import ListenV1Configure
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from rig import media, until, words
from rig.talk import pcm, run_agent
from speechfleet.gateway.deepgram.stream_audio import StreamDecoder
from speechfleet.gateway.raw_audio import RawFormat

FIRST, SECOND = words(media.FIRST), words(media.SECOND)
LINEAR = {"model": "nova-3", "encoding": "linear16", "sample_rate": 16_000}


def say(live, audio):
    """The messages have an odd size, so that they split samples."""
    for at in range(0, len(audio), 3_201):
        live.send_media(audio[at : at + 3_201])


def validated(message):
    assert not isinstance(message, dict)
    return type(message).model_validate(message.dict())


def stream(listen, audio, **options):
    """Send all the audio and close the stream. Returns every message."""
    with listen.connect(**options) as live:
        say(live, audio)
        live.send_close_stream()
        return list(map(validated, live))


def text_of(results):
    return results.channel.alternatives[0].transcript


def finals(messages, channel=0):
    found = [each for each in messages if each.type == "Results" and each.is_final]
    return [each for each in found if each.channel_index[0] == channel]


def test_pauses_end_turns_and_long_ones_end_utterances(deepgram):
    audio = pcm(1, media.FIRST, 0.8, media.SECOND, 3, media.FIRST, 3)
    messages = stream(deepgram(), audio, **LINEAR, endpointing=500, utterance_end_ms=2_000, vad_events="true")
    assert [words(text_of(each)) for each in finals(messages)] == [FIRST, SECOND, FIRST]
    assert all(each.speech_final for each in finals(messages))
    assert [each.type for each in messages if each.type != "SpeechStarted"] == [
        *["Results", "Results", "UtteranceEnd"],
        *["Results", "UtteranceEnd", "Metadata"],
    ]
    assert 1 <= messages[0].timestamp < 1.5
    last = finals(messages)[-1]
    timed = last.channel.alternatives[0].words
    assert last.start <= timed[0].start < timed[-1].end == messages[-2].last_word_end
    assert messages[-1].duration == pytest.approx(len(audio) / 32_000, abs=0.001)


def test_interim_results_come_before_the_turn_ends_and_every_finalize_is_answered(deepgram):
    with deepgram().connect(**LINEAR, interim_results="true", endpointing=10_000, punctuate="true") as live:
        live.send_keep_alive()
        say(live, pcm(media.FIRST))
        assert not live.recv().is_final
        live.send_finalize()
        final = next(each for each in live if each.is_final)
        live.send_finalize()
        empty = live.recv()
    assert words(text_of(final)) == FIRST
    assert text_of(final).endswith("market.")
    assert (final.from_finalize, empty.from_finalize, text_of(empty)) == (True, True, "")


def test_without_endpointing_text_comes_but_no_speech_final(deepgram):
    messages = stream(deepgram(), pcm(media.FIRST, 1), **LINEAR, endpointing="false", diarize="true")
    assert [(words(text_of(each)), each.speech_final) for each in finals(messages)] == [(FIRST, False)]
    assert [each["parameter"] for each in messages[0].metadata.warnings] == ["diarize"]


@pytest.mark.parametrize("encoding", ["mulaw", "alaw", "linear32", None])
def test_telephone_audio_floats_and_a_wav_file_are_read(deepgram, tmp_path, encoding):
    narrow = pcm(media.SECOND, rate=8_000)
    speech = media.sentence(media.SECOND)
    audio = {
        "mulaw": audioop.lin2ulaw(narrow, 2),
        "alaw": audioop.lin2alaw(narrow, 2),
        "linear32": (np.frombuffer(narrow, "<i2") / 32_768).astype("<f4").tobytes(),
        None: media.save(tmp_path / "a.wav", speech, speech, rate=44_100).read_bytes(),
    }[encoding]
    messages = stream(deepgram(), audio, model="nova-3", encoding=encoding, sample_rate=encoding and 8_000)
    assert [words(text_of(each))[-3:] for each in finals(messages)] == [SECOND[-3:]]


def test_multichannel_transcribes_each_channel_alone(deepgram):
    left, right = (np.frombuffer(pcm(text, 3), "<i2")[:80_000] for text in (media.FIRST, media.SECOND))
    audio = np.stack([left, right], axis=1).tobytes()
    messages = stream(deepgram(), audio, **LINEAR, channels=2, multichannel="true")
    assert [[words(text_of(each)) for each in finals(messages, number)] for number in (0, 1)] == [
        [FIRST],
        [SECOND],
    ]


def test_redaction_holds_across_pauses_and_turns_interim_results_off(deepgram):
    groups = ["My card number is four five three nine,", 1, "one four eight eight, zero three four three,", 1]
    audio = pcm(*groups, "six four six seven.")
    *results, _ = stream(deepgram(), audio, **LINEAR, redact="pci", interim_results="true", language="en")
    assert [text_of(each) for each in results] == ["my card number is [CARD]"]


def test_bad_messages_are_answered_and_only_one_that_asks_for_redaction_closes(deepgram):
    with deepgram().connect(**LINEAR) as live:
        live._send("[")
        assert validated(live.recv()).variant == "SchemaError"
        live.send_configure(ListenV1Configure(keyterms=["x" * 300]))
        assert validated(live.recv()).type == "ConfigureFailure"
        live.send_configure(ListenV1Configure(keyterms=["market"]))
        assert validated(live.recv()).keyterms == ["market"]
        live.send_configure(ListenV1Configure(features={"redact": True}))
        assert validated(live.recv()).type == "Error"
        with pytest.raises(ConnectionClosedError):
            live.recv()


def test_compressed_audio_is_refused_in_words(deepgram, tmp_path):
    with deepgram().connect(model="nova-3") as live:
        live.send_media(media.save(tmp_path / "a.webm", media.speech(), codec="libopus").read_bytes())
        assert "WAV file, or raw samples" in live.recv().description


@pytest.mark.parametrize(
    "query", ["redact=phi", "encoding=opus", "encoding=linear16", "sample_rate=1", "endpointing=soon"]
)
def test_bad_option_is_refused_at_the_handshake(teams, query):
    url = f"ws://127.0.0.1:{teams.port}/v1/listen?{query}"
    with pytest.raises(InvalidStatus) as caught, connect(url, subprotocols=["token", "team"]):
        pass
    response = caught.value.response
    assert response.status_code == 400
    assert json.loads(response.body)["err_msg"] == response.headers["dg-error"]


def test_browser_gives_its_key_as_a_subprotocol_and_the_keys_quota_holds(teams, deepgram):
    with connect(f"ws://127.0.0.1:{teams.port}/v1/listen", subprotocols=["token", "one"]) as browser:
        assert browser.subprotocol == "token"
        with pytest.raises(InvalidStatus, match="429"), deepgram("one").connect(**LINEAR):
            pass
        browser.send(b"")
        assert [json.loads(each)["type"] for each in browser] == ["Metadata"]
    assert [each.type for each in stream(deepgram("one"), b"", **LINEAR)] == ["Metadata"]
    until(lambda: not teams.fleet.status().holds)
    assert "Traceback" not in teams.log("gateway")


@settings(derandomize=True, database=None, max_examples=50)
@given(st.lists(st.integers(0, 200), max_size=8), st.binary(min_size=16, max_size=120), st.booleans())
def test_decoding_does_not_depend_on_where_messages_are_cut(cuts, samples, has_header):
    format = RawFormat("alaw", 8_000, channels=2)
    whole = format.wav_header() + samples if has_header else samples
    edges = [0, *sorted(cuts), len(whole) + 200]
    decoder = StreamDecoder(None if has_header else format, split_channels=2)
    decoded = [decoder.decode(whole[start:end]) for start, end in pairwise(edges)]
    assert b"".join(each[1] for each in decoded if each) == audioop.alaw2lin(samples[1::2], 2)


@pytest.mark.parametrize("turns", ["local", "server"])
def test_pipecat_gets_its_transcripts(teams, turns):
    audio = pcm(media.FIRST, 1 if turns == "server" else 0)
    assert (
        words(run_agent("voice_agent.py", "deepgram", f"ws://127.0.0.1:{teams.port}", turns, audio=audio))
        == FIRST
    )


def test_livekit_gets_each_turn_between_a_start_and_an_end(teams):
    audio = pcm(media.FIRST, 1, media.SECOND)
    printed = run_agent("livekit_agent.py", "deepgram", f"{teams.base}/v1/listen", "stream", audio=audio)
    events = [json.loads(each) for each in printed.splitlines()]
    assert [words(each["text"]) for each in events if each["type"] == "final_transcript"] == [FIRST, SECOND]
    kinds = [
        each["type"] for each in events if each["type"] not in ("interim_transcript", "recognition_usage")
    ]
    assert kinds == ["start_of_speech", "final_transcript", "end_of_speech"] * 2
