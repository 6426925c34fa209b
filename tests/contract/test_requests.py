import json

import pytest

from speechfleet.contract import CallResult, FleetError
from speechfleet.contract.chains import parse_chained
from speechfleet.contract.requests import CallRequest, TranscribeRequest


@pytest.mark.parametrize(
    ("given", "code"),
    [
        ("DE", "de"),
        (" German ", "de"),
        ("pt-BR", "pt"),
        ("zh_CN", "zh"),
        ("Haitian Creole", "ht"),
        ("auto", None),
    ],
)
def test_language_is_a_code_or_a_name_in_any_case(given, code):
    assert TranscribeRequest.parse({"audio": "a", "language": given}).language == code


@pytest.mark.parametrize(
    ("fields", "code", "fault"),
    [
        ({"audio": "a", "langauge": "en"}, "invalid_request", "did you mean 'language'"),
        ({"audio": "a", "model": "evil/model"}, "invalid_request", "no field 'model'"),
        ({"audio": "a", "language": "Germn"}, "invalid_request", "did you mean 'german'"),
        ({}, "invalid_request", "audio"),
        ({"audio": "a", "prompt": "x" * 10_001}, "invalid_request", "10000"),
        ({"audio": "a", "metadata": {"x": "y" * 20_000}}, "too_large", "metadata"),
    ],
)
def test_bad_request_is_refused(fields, code, fault):
    with pytest.raises(FleetError, match=fault) as caught:
        TranscribeRequest.parse(fields)
    assert caught.value.code == code


@pytest.mark.parametrize("payload", [float("nan"), b"bytes", {"set": {1}}])
def test_payload_must_be_json(payload):
    with pytest.raises(FleetError, match="not JSON"):
        CallRequest.parse({"payload": payload})


def test_previous_result_fills_only_what_is_missing():
    assert parse_chained(TranscribeRequest, {}, [{"audio": "/a", "duration": 1}]).audio == "/a"
    assert parse_chained(TranscribeRequest, {"audio": "/b"}, [{"audio": "/a"}]).audio == "/b"
    assert parse_chained(CallRequest, {}, [{"text": "hi"}]).payload == {"text": "hi"}
    assert parse_chained(CallRequest, {"payload": None}, [{"text": "hi"}]).payload is None


def test_payload_is_refused_before_it_is_too_deep_for_a_result():
    deepest = json.loads("[" * 200 + "]" * 200)
    assert (
        CallResult(value=CallRequest.parse({"payload": deepest}).payload).model_dump(mode="json")["value"]
        == deepest
    )
    with pytest.raises(FleetError, match="nested more than 200 deep"):
        CallRequest.parse({"payload": [deepest]})
