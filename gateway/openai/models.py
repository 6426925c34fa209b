"""The routes that list the fleet's units as OpenAI's models."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request

from speechfleet.contract.names import find_unit
from speechfleet.contract.requests import SpeakRequest
from speechfleet.contract.status import WorkerStatus
from speechfleet.contract.units import UnitInfo
from speechfleet.gateway.aliases import chat_unit_for, unit_for
from speechfleet.gateway.context import caller_of, client_of, fleet_config_of

router = APIRouter()


@router.get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    """List the units, each with its kind and tasks."""
    units = (await fleet_config_of(request)).units
    workers = await _visible_workers(request)
    return {"object": "list", "data": [_model(name, name, units[name], workers) for name in sorted(units)]}


@router.get("/v1/models/{id}")
async def show_model(request: Request, id: str) -> dict[str, Any]:
    """Show a unit, by its own name or by one of OpenAI's model names."""
    fleet_config = await fleet_config_of(request)
    is_openai_audio_model = unit_for(id) is None
    if is_openai_audio_model:
        name = "tts" if "tts" in id else "asr"
    else:
        name = chat_unit_for(id, fleet_config.units) or "llm"
    unit = fleet_config.find(name)
    return _model(id, unit, fleet_config.units[unit], await _visible_workers(request))


@router.get("/v1/audio/models")
async def list_speech_models(request: Request) -> dict[str, Any]:
    """List the units that speak, in Open WebUI's format."""
    units = (await fleet_config_of(request)).units
    return {"models": [{"id": name} for name in sorted(units) if SpeakRequest.task in units[name].tasks]}


async def _visible_workers(request: Request) -> Sequence[WorkerStatus]:
    """The fleet's workers for an admin. Other callers get none, since they may not see the fleet's status."""
    if not caller_of(request).is_admin:
        return []
    return (await client_of(request).status()).workers


def _model(model_id: str, unit: str, info: UnitInfo, workers: Sequence[WorkerStatus]) -> dict[str, Any]:
    serving = []
    for worker in workers:
        if served := find_unit(unit, worker.models):
            serving.append({"name": worker.name, **worker.models[served].model_dump()})
    return {
        "id": model_id,
        "object": "model",
        "created": 0,
        "owned_by": "speechfleet",
        **info.model_dump(include={"kind", "tasks"}),
        "workers": serving,
    }
