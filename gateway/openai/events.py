"""Server-sent events, in which OpenAI's API streams its responses."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any

from speechfleet.contract.errors import FleetError
from speechfleet.gateway.errors import error_body

EVENT_STREAM = "text/event-stream"


def encode_event(event: Mapping[str, Any]) -> bytes:
    return f"data: {json.dumps(event)}\n\n".encode()


async def encode_events(events: AsyncIterator[Mapping[str, Any]]) -> AsyncGenerator[bytes, None]:
    """A failure after the first event becomes an `error` event, since the HTTP status has been sent by then."""
    has_begun = False
    try:
        async for event in events:
            has_begun = True
            yield encode_event(event)
    except FleetError as error:
        if not has_begun:
            raise
        yield encode_event({"type": "error", **error_body(error)})
