"""The `function` kind's model, which calls what a user's loader returned, and its pass-through processor."""

import importlib.util
import json
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from speechfleet.contract.errors import FleetError
from speechfleet.contract.json_values import check_json
from speechfleet.contract.kinds import FunctionSettings
from speechfleet.contract.limits import MAX_PAYLOAD_BYTES
from speechfleet.contract.requests import CallRequest
from speechfleet.contract.results import CallResult
from speechfleet.host.settings_loader import config_path
from speechfleet.worker.models.base import LoadContext, Model, Output, Processor
from speechfleet.worker.models.pieces import Piece


class FunctionProcessor(Processor[CallRequest, None, None, Any]):
    def __init__(self, loader: str) -> None:
        self._loader = loader

    def prepare(self, request: CallRequest, part: None, done: Sequence[Any]) -> Iterator[tuple[None, Piece]]:
        if not done:
            yield None, Piece(request.payload)

    def complete(self, item: None, answer: Any) -> Output[Any]:
        return Output(answer, 1.0)

    def finalize(self, request: CallRequest, part: None, values: Sequence[Any]) -> CallResult:
        return CallResult(model=self._loader, value=values[0])


class FunctionModel(Model[Any, Any]):
    is_serial = True

    def __init__(self, settings: FunctionSettings, context: LoadContext) -> None:
        super().__init__(partial(FunctionProcessor, settings.loader))
        context.announce(f"loading {settings.loader}", None)
        try:
            self._function = pkgutil.resolve_name(settings.loader)(device=context.device, **settings.options)
        except SystemExit as error:
            raise RuntimeError(f"the loader called sys.exit({error.code!r})") from error
        if not callable(self._function):
            raise TypeError(f"{settings.loader} returned {type(self._function).__name__}, not a callable")

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        return list(map(self._call, inputs))

    def close(self) -> None:
        close = getattr(self._function, "close", None)
        if callable(close):
            close()

    def _call(self, payload: Any) -> Any:
        try:
            # Pass a copy of the payload, since the function may change it and is called again after out-of-memory.
            value = self._function(json.loads(json.dumps(payload)))
        except SystemExit as error:
            raise FleetError("unit_failed", f"The function called sys.exit({error.code!r}).") from error
        try:
            check_json(value, "The function's value", MAX_PAYLOAD_BYTES)
        except ValueError as error:
            raise FleetError("unit_failed", str(error)) from error
        # Return a copy in plain JSON types, so that the function can't change its result afterwards.
        return json.loads(json.dumps(value))


def find_loader(settings: FunctionSettings, context: LoadContext) -> None:
    """Check that a worker could find the loader's package, without importing it."""
    package = settings.loader.replace(":", ".").partition(".")[0]
    folders = [*sys.path, str(Path.cwd())]
    if config := config_path():
        folders.append(str(config.parent))
    if not (importlib.util.find_spec(package) or PathFinder.find_spec(package, folders)):
        raise FleetError(
            "load_failed", f"The loader's module {package} is neither installed nor beside the settings."
        )
