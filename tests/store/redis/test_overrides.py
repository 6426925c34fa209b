"""The libraries' private methods that we override. A new version may change any without notice."""

import inspect
import re

import pytest
from celery.worker.request import Request

from speechfleet.scheduler import app, backend, beat, broker
from speechfleet.store.files import s3
from speechfleet.store.redis import full_memory, overrides, pools
from speechfleet.worker.parent import messages, replies

#: Each override, with the first parameters that the library's method has.
OVERRIDES = {
    (overrides.App, "_connection"): ["self", "url"],
    (overrides.App, "_get_backend"): ["self"],
    (overrides.Backend, "_create_client"): ["self", "params"],
    (overrides.Channel, "_get_client"): ["self"],
    (overrides.Channel, "_get_pool"): ["self", "asynchronous"],
    (overrides.Channel, "_subscribe"): ["self"],
    (overrides.Channel, "_receive_one"): ["self", "c"],
    (overrides.Connection, "_connect"): ["self"],
    (replies.ResumingResultHandler, "_recv_message"): ["self", "add_reader"],
    (s3.S3, "_call_s3"): ["self", "method"],
}


def test_no_other_private_method_is_overridden():
    classes = [
        each
        for module in (app, backend, beat, broker, full_memory, messages, overrides, pools, replies, s3)
        for each in vars(module).values()
        if inspect.isclass(each) and each.__module__ == module.__name__
    ]
    found = {
        (ours, name)
        for ours in classes
        for name, member in vars(ours).items()
        if inspect.isfunction(member) and name[0] == "_" != name[1] and hasattr(ours.__base__, name)
    }
    assert found == OVERRIDES.keys()


@pytest.mark.parametrize(("ours", "name"), OVERRIDES, ids=lambda each: getattr(each, "__name__", each))
def test_library_still_has_the_method_and_calls_it(ours, name):
    parameters = list(inspect.signature(getattr(ours.__base__, name)).parameters)
    assert parameters[:2] == OVERRIDES[ours, name]
    assert f".{name}" in inspect.getsource(inspect.getmodule(ours.__base__))


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (overrides.Channel.__base__, ["_in_listen", "_registered", "_on_connection_disconnect"]),
        (overrides.App.__base__, ["_pool"]),
        (overrides.Connection.__base__, ["_sock"]),
        (Request, ["_argsrepr", "_kwargsrepr"]),
    ],
)
def test_library_still_has_the_private_attributes_that_we_use(kind, names):
    assert [name for name in names if not re.search(rf"\b{name}\b", inspect.getsource(kind))] == []
