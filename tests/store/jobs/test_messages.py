import base64
import json
import zlib

import pytest
from hypothesis import given, settings

from rig.messages import entries, entry, envelope, nested
from speechfleet.store.jobs.messages import read_message


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(entries("a"))
def test_any_entry_is_read_and_reads_the_same_once_it_is_rewritten(sent):
    message = read_message(sent)
    if message.job_id is not None:
        again = read_message(message.rewritten("unit.echo"))
        assert (again.job_id, again.task, again.fault) == (message.job_id, message.task, message.fault)
        assert repr((again.arguments, again.headers)) == repr((message.arguments, message.headers))


@pytest.mark.parametrize(
    ("sent", "told"),
    [
        (entry("a", f'[[], {{"payload": {nested(500)}}}, {{}}]'), "nested more than 200 deep"),
        (entry("a", nested(100_000)), "nested more than 200 deep"),
        (entry("a", "[[], {}]"), "not [args, kwargs, embed]"),
        (entry("a", "secret"), "can't be read as JSON"),
        (entry("a", eta="secret"), "eta"),
        (entry("a", task="speechfleet.speek"), "did you mean 'speechfleet.speak'"),
    ],
    ids=range(6),
)
def test_fault_says_what_is_wrong_and_quotes_no_input(sent, told):
    message = read_message(sent)
    assert (message.job_id, told in message.fault, "secret" in message.fault) == ("a", True, False)


@pytest.mark.parametrize("job_id", [None, "", True, ["a"], "\ud800", "a" * 1001], ids=range(6))
def test_what_is_no_id_names_no_job(job_id):
    assert read_message(entry(job_id)).job_id is None


def test_compressed_body_and_the_first_protocol_are_read():
    packed = envelope("a", compression="application/x-gzip")
    packed["body"] = base64.b64encode(zlib.compress(b'[[], {"payload": 1}, null]')).decode()
    old = entry(None, '{"task": "speechfleet.call", "id": "a", "kwargs": {"payload": 1}}')
    for sent in (json.dumps(packed), json.dumps(json.loads(old) | {"headers": {}})):
        message = read_message(sent)
        assert (message.job_id, message.kwargs, message.fault) == ("a", {"payload": 1}, None)
