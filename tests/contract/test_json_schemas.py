"""Which schemas a request takes, and what their grammars allow."""

import json
import socket

import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel

from speechfleet.contract import FleetError, limits
from speechfleet.contract.json_schemas import grammar_of
from speechfleet.contract.requests import CallRequest, GenerateRequest
from speechfleet.contract.steps import planned_steps

A = {"type": "object", "properties": {"a": {"type": "integer"}}}


def parse(schema):
    return GenerateRequest.parse({"prompt": "Hi", "json_schema": schema})


def allows(schema, answer):
    matcher = LLMatcher(LLTokenizer("byte"), grammar_of(parse(schema).json_schema), log_level=0)
    return matcher.consume_tokens(list(json.dumps(answer).encode())) and matcher.is_accepting()


def chain_of_references(count):
    links = {str(at): {"type": "array", "items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(count)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(count): {}}}


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ("{}", "valid dictionary"),
        ({"type": "text"}, "Invalid type: text"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "#/nowhere"}, "does not exist"),
        ({"const": float("nan")}, "not JSON"),
        ({"const": "\ud800"}, "not JSON"),
        ({"name": "call", "schema": A}, "the schema itself"),
        ({"description": "a" * limits.MAX_SCHEMA_BYTES}, "too_large"),
        (chain_of_references(900), "too_large: The depths"),
    ],
)
def test_unusable_schema_is_refused_with_the_reason(schema, reason):
    with pytest.raises(FleetError, match=reason):
        parse(schema)


def test_longest_chain_of_references_that_is_taken_compiles():
    assert allows(chain_of_references((limits.MAX_SCHEMA_REFERENCE_LEVELS - 1) // 4), [[[]]])


def test_remote_reference_is_refused_and_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(FleetError, match="does not fetch"):
            parse({"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"})
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("schema", "is_allowed"),
    [
        (A, False),
        ({"anyOf": [A, {"type": "null"}]}, False),
        (A | {"additionalProperties": True}, True),
        (A | {"required": ["b"]}, True),
        ({"type": "object"}, True),
        ({"allOf": [A, {"properties": {"b": {}}}]}, True),
        ({"$defs": {"a": A}, "$ref": "#/$defs/a", "properties": {"b": {}}, "required": ["b"]}, True),
    ],
)
def test_object_gets_other_properties_only_if_the_schema_asks(schema, is_allowed):
    assert (allows(schema, {"a": 1, "b": 2}) or allows(schema, {"b": 2, "a": 1})) == is_allowed


def test_step_takes_a_pydantic_model():
    class Call(BaseModel):
        reason: str

    request = CallRequest.parse({"then": [{"task": "generate", "json_schema": Call}]})
    assert planned_steps(request)[0].json_schema == Call.model_json_schema()
