"""One module or package for each kind. A kind knows nothing of Redis or Celery."""

import pkgutil
from typing import Any

from speechfleet.contract.settings import UnitSettings
from speechfleet.worker.units.base import LoadContext, Unit

# By name, so that a worker imports only the engines that it uses.
_KINDS = {
    "function": "speechfleet.worker.units.function:FunctionUnit",
    "transformers": "speechfleet.worker.units.pipeline:PipelineUnit",
    "whisper": "speechfleet.worker.units.whisper.unit:WhisperUnit",
}


def load_unit(settings: UnitSettings, context: LoadContext) -> Unit[Any, Any, Any]:
    unit: Unit[Any, Any, Any] = pkgutil.resolve_name(_KINDS[settings.kind])(settings, context)
    return unit
