"""Queue entries, valid and malformed, as a producer that doesn't use Celery might send them."""

import base64
import json

from hypothesis import strategies as st

_PLAIN = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=8)
_TRICKY = st.sampled_from(
    [
        "\ud800",
        "9999-12-31T23:59:59-23:00",
        "0001-01-01T00:00:00+23:00",
        "application/x-gzip",
        "application/x-python-serialize",
        10**30,
        [[[1]]],
        {"__type__": "datetime", "__value__": 1},
        {"__type__": "decimal", "__value__": "x"},
        {"task": 5, "options": [], "args": 1},
        [{"task": "mine.done", "options": {"queue": 7}}],
    ]
)
ANY = _TRICKY | st.recursive(
    _PLAIN,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)
_HEADERS = "task id eta expires group group_index root_id parent_id retries timelimit compression shadow"
_HEADERS += " stamps stamped_headers ignore_result argsrepr kwargsrepr origin lang replaced_task_nesting"
_PATHS = [
    *(("headers", name) for name in _HEADERS.split()),
    *(
        ("properties", name)
        for name in ("delivery_tag", "delivery_info", "body_encoding", "priority", "reply_to")
    ),
    *(("body", 2, name) for name in ("callbacks", "errbacks", "chain", "chord")),
    *(("body", 1, name) for name in ("payload", "unit", "metadata")),
    *(("body", index) for index in range(3)),
    *((name,) for name in ("headers", "properties", "body", "content-type", "content-encoding")),
]
_ABSENT = object()


def nested(depth):
    return "[" * depth + "]" * depth


def entry(job_id, body='[[], {"payload": 1}, {}]', **headers):
    """A queue entry. `body` is JSON text and not a value, so that it can be malformed."""
    return json.dumps(envelope(job_id, **headers) | {"body": base64.b64encode(body.encode()).decode()})


def envelope(job_id, **headers):
    return {
        "body": [[], {"payload": 1}, {}],
        "content-type": "application/json",
        "content-encoding": "utf-8",
        "headers": {"task": "speechfleet.call", "id": job_id} | headers,
        "properties": {
            "body_encoding": "base64",
            "delivery_tag": job_id,
            "delivery_info": {"exchange": "", "routing_key": "unit.echo"},
        },
    }


@st.composite
def entries(draw, job_id):
    """A good message with up to three values replaced or left out, and now and then cut short or not JSON at all."""
    message = envelope(job_id)
    paths = draw(st.lists(st.sampled_from(_PATHS), min_size=1, max_size=3, unique=True))
    # Deepest first, so that a value is changed before its container is.
    for *parents, name in sorted(paths, key=len, reverse=True):
        holder = message
        for key in parents:
            holder = holder[key]
        value = draw(ANY | st.just(_ABSENT))
        if value is not _ABSENT:
            holder[name] = value
        elif isinstance(holder, list):
            holder[name] = None
        else:
            holder.pop(name, None)
    if "body" in message and draw(st.integers(0, 9)) < 9:
        message["body"] = base64.b64encode(json.dumps(message["body"]).encode()).decode()
    whole = json.dumps(message).encode()
    return draw(st.sampled_from([whole] * 17 + [whole[:-9], b"\xff" + whole, json.dumps(draw(ANY)).encode()]))
