"""Sending jobs to a fleet. The names exported here are public."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["AsyncFleet", "AsyncJob", "Fleet", "Hold", "Job", "Voices", "render"]

if TYPE_CHECKING:
    from speechfleet.client.asynchronous import AsyncFleet, AsyncJob
    from speechfleet.client.fleet import Fleet
    from speechfleet.client.formats.rendering import render
    from speechfleet.client.hold import Hold
    from speechfleet.client.job import Job
    from speechfleet.client.voices import Voices
else:
    # The public names are imported lazily, since the embedded supervisor starts from this package and needs none.
    _MODULES = {
        "AsyncFleet": "asynchronous",
        "AsyncJob": "asynchronous",
        "Fleet": "fleet",
        "Hold": "hold",
        "Job": "job",
        "Voices": "voices",
        "render": "formats.rendering",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
