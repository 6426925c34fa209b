"""Checking a request's `json_schema`, and compiling it to the grammar that constrains a chat model's answer."""

import json
from functools import lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator

from speechfleet.contract import limits
from speechfleet.contract.errors import FleetError
from speechfleet.contract.json_values import check_json

_MAX_REASON_CHARACTERS = 300
#: The keywords under which a schema has one subschema or a list of them, and those under which it has them by name.
_NESTING_KEYWORDS = ("items", "prefixItems", "anyOf", "oneOf", "additionalProperties")
_NAMING_KEYWORDS = ("properties", "$defs", "definitions")
#: The keywords by which an object may need properties that its own `properties` don't list.
_EXTENDING_KEYWORDS = frozenset({"$ref", "allOf", "anyOf", "oneOf", "minProperties", "patternProperties"})


def schema_of_model(value: Any) -> Any:
    """The JSON Schema of a pydantic model's class. Any other value is returned as it is."""
    return value.model_json_schema() if isinstance(value, type) and issubclass(value, BaseModel) else value


def grammar_of(schema: dict[str, Any]) -> str:
    """llguidance's grammar for a checked schema. An object gets only the properties that it lists, where possible."""
    grammar, _ = _compile(json.dumps(schema))
    closed, fault = _compile(json.dumps(_closed(schema)))
    return grammar if fault else closed


def _check_schema(schema: dict[str, Any]) -> dict[str, Any]:
    check_json(schema, "json_schema", limits.MAX_SCHEMA_BYTES)
    # llguidance follows references by recursion, and a long chain of them overflows the stack and kills the process.
    levels, limit = _reference_levels(schema), limits.MAX_SCHEMA_REFERENCE_LEVELS
    if levels > limit:
        raise FleetError(
            "too_large", f"The depths of json_schema's $refs add up to {levels:,}; the limit is {limit:,}."
        )
    if isinstance(schema.get("schema"), dict) or isinstance(schema.get("json_schema"), dict):
        raise ValueError(
            "it must be the schema itself, without the response_format that OpenAI puts around one"
        )
    _, fault = _compile(json.dumps(schema))
    if fault:
        raise ValueError(
            f"it is invalid or not supported: {' '.join(fault.split())[:_MAX_REASON_CHARACTERS]}"
        )
    return schema


JsonSchema = Annotated[dict[str, Any], BeforeValidator(schema_of_model), AfterValidator(_check_schema)]


@lru_cache(maxsize=32)  # A batch has the same schema for every row.
def _compile(schema_json: str) -> tuple[str, str]:
    """The schema's grammar, and why it can't be used, or "". llguidance never fetches a `$ref`."""
    from llguidance import LLMatcher

    schema = json.loads(schema_json)
    # With no choice of whitespace, a model can't loop on it. This also replaces any options of the schema's own, which
    # could turn checks off.
    schema["x-guidance"] = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    try:
        grammar = LLMatcher.grammar_from_json_schema(schema)
    except ValueError as error:
        return "", str(error)
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return grammar, messages[0] if is_error else ""


def _reference_levels(value: Any, depth: int = 1) -> int:
    """The sum of the depths of all `$ref`s, which bounds how deep any chain of them leads."""
    if isinstance(value, dict):
        return depth * ("$ref" in value) + _reference_levels(list(value.values()), depth)
    if isinstance(value, list | tuple):
        return sum(_reference_levels(each, depth + 1) for each in value)
    return 0


def _closed(schema: Any) -> Any:
    """The schema with `additionalProperties` off by default. JSON Schema has it on, and a model then invents fields."""
    if isinstance(schema, list):
        return list(map(_closed, schema))
    if not isinstance(schema, dict):
        return schema
    properties, required = schema.get("properties"), schema.get("required")
    if "allOf" in schema or (properties and schema.keys() & _EXTENDING_KEYWORDS):
        return schema
    closed = schema | {name: _closed(schema[name]) for name in _NESTING_KEYWORDS if name in schema}
    for keyword in _NAMING_KEYWORDS:
        if isinstance(named := schema.get(keyword), dict):
            closed[keyword] = {name: _closed(each) for name, each in named.items()}
    if not (properties and isinstance(properties, dict)):
        return closed
    needs_others = isinstance(required, list) and any(str(name) not in properties for name in required)
    return {"additionalProperties": needs_others} | closed
