"""Checking a value that must travel as JSON: its size and its depth."""

import json

from speechfleet.contract import limits
from speechfleet.contract.errors import FleetError


def check_json(value: object, name: str, max_bytes: int) -> None:
    """Raise ValueError for what JSON can't carry, and `too_large` past `max_bytes`."""
    try:
        size = len(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from error
    if size > 2 * limits.MAX_JSON_DEPTH and is_deeper_than(value, limits.MAX_JSON_DEPTH):
        raise ValueError(f"{name} is nested more than {limits.MAX_JSON_DEPTH} deep")
    if size > max_bytes:
        raise FleetError("too_large", f"{name} is {size:,} bytes of JSON; the limit is {max_bytes:,}.")


def is_deeper_than(value: object, depth: int) -> bool:
    """Whether the value nests more than `depth` levels. It loops, since recursion could overflow the stack."""
    level = [value]
    for _ in range(depth + 1):
        containers = [each for each in level if isinstance(each, dict | list | tuple)]
        if not containers:
            return False
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    return True
