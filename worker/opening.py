"""From an order to work for the runner. A bad request or bad audio is refused here, before a model is loaded for it."""

from contextlib import ExitStack
from dataclasses import replace

from speechfleet.contract.errors import FleetError
from speechfleet.contract.names import find_unit, suggest
from speechfleet.contract.requests import REQUESTS, TranscribeRequest
from speechfleet.contract.settings import Settings
from speechfleet.store.orders import Order
from speechfleet.worker.failures import needing_extra
from speechfleet.worker.inputs import open_input
from speechfleet.worker.work import Work


def open_work(order: Order, unit: str, settings: Settings, files: ExitStack) -> Work:
    """`unit` is the one that would run it. Its input stays open until `files` is closed."""
    if order.garbled:
        raise FleetError("invalid_request", "The message's arguments are not plain JSON.")
    request = REQUESTS[order.task].parse(order.fields, order.previous)
    if not find_unit(order.unit, [unit]):
        hint = suggest(order.unit, settings.units)
        raise FleetError("unknown_unit", f"There is no unit {order.unit!r}{hint}")
    request.check_kind(unit, settings.units[unit].kind)
    if not isinstance(request, TranscribeRequest):
        return Work(request, None)
    with needing_extra():
        from speechfleet.worker.audio.container import measure

    source = files.enter_context(open_input(request.audio, [*settings.input_roots, settings.storage]))
    return Work(request, replace(source, seconds=measure(source)))
