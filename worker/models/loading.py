"""Fetching and loading a unit, with the fetch function and the model class that `contract/kinds.py` names for it."""

import pkgutil
from contextlib import suppress
from typing import Any

from speechfleet.contract.kinds import KINDS
from speechfleet.contract.units import ModelSettings, UnitSettings
from speechfleet.worker.models.base import AnyModel, LoadContext
from speechfleet.worker.models.runtime.hub import cached_commit


def import_engine(settings: UnitSettings) -> None:
    """Import a kind's libraries before a unit loads, so that their memory isn't measured as part of its size."""
    # An import error is ignored here, since the load itself reports it.
    with suppress(Exception):
        _resolve(KINDS[settings.kind].model)


def fetch_unit(settings: UnitSettings, context: LoadContext) -> None:
    """Download and check a unit's files, without loading it."""
    _resolve(KINDS[settings.kind].fetch)(settings, context)


def load_unit(settings: UnitSettings, context: LoadContext) -> AnyModel:
    model: AnyModel = _resolve(KINDS[settings.kind].model)(settings, context)
    return model


def model_label(unit: UnitSettings) -> str:
    """The model's name, plus its commit if known, since workers may have cached different commits of one branch."""
    if isinstance(unit, ModelSettings) and (commit := cached_commit(unit.model, unit.revision)):
        return f"{unit.title}@{commit}"
    return unit.title


def _resolve(name: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{name}")
