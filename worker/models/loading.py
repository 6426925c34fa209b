"""Fetching and loading a unit, by the names that `contract/kinds.py` gives for its kind."""

import pkgutil
from contextlib import suppress
from typing import Any

from speechfleet.contract.kinds import KINDS
from speechfleet.contract.units import ModelSettings, UnitSettings
from speechfleet.worker.models.base import AnyModel, LoadContext
from speechfleet.worker.models.runtime.hub import cached_commit


def import_engine(settings: UnitSettings) -> None:
    """Import a kind's libraries before its load, so that they don't count towards the first unit's size."""
    # An import error is ignored here, since the load itself reports it.
    with suppress(Exception):
        _resolve(KINDS[settings.kind].model)


def fetch_unit(settings: UnitSettings, context: LoadContext) -> None:
    """Download a unit's files without loading it."""
    _resolve(KINDS[settings.kind].fetch)(settings, context)


def load_unit(settings: UnitSettings, context: LoadContext) -> AnyModel:
    model: AnyModel = _resolve(KINDS[settings.kind].model)(settings, context)
    return model


def model_label(unit: UnitSettings) -> str:
    """The model's name, with its commit where that is known: a branch may be at another commit on each worker."""
    if isinstance(unit, ModelSettings) and (commit := cached_commit(unit.model, unit.revision)):
        return f"{unit.title}@{commit}"
    return unit.title


def _resolve(name: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{name}")
