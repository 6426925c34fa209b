"""The routes about the fleet itself: its models, health, status and metrics, and handing a device over."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import Response

from speechfleet.client.event_loop import off_loop
from speechfleet.client.service import ServiceFleet
from speechfleet.contract.errors import FleetUnreachable
from speechfleet.contract.limits import MAX_HOLD_SECONDS, MAX_WAIT_SECONDS
from speechfleet.contract.names import find_unit
from speechfleet.contract.requests import SpeakRequest
from speechfleet.contract.status import WorkerStatus
from speechfleet.contract.units import UnitInfo
from speechfleet.gateway.access import require_admin
from speechfleet.gateway.aliases import chat_unit_for, unit_for
from speechfleet.gateway.bodies import described, read_json
from speechfleet.gateway.calls import caller_of, client_of, config_of, fleet_of
from speechfleet.gateway.native.metrics import FleetCollector

router = APIRouter()

_RECENT_JOBS = 20
_ADMIN = [Depends(require_admin)]


class UnloadBody(BaseModel):
    # A misspelt unit must not unload every one.
    model_config = ConfigDict(extra="forbid")

    unit: str | None = None
    model: str | None = None
    worker: str | None = None
    hold: float = Field(default=0, ge=0, le=MAX_HOLD_SECONDS)
    timeout: float = Field(default=300, ge=0, le=MAX_WAIT_SECONDS)


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz")
async def is_alive() -> dict[str, str]:
    return {"status": "ok"}


@router.head("/readyz", include_in_schema=False)
@router.get("/readyz")
async def is_ready(request: Request) -> dict[str, str]:
    """Whether a job would be accepted, which takes Redis and no worker."""
    try:
        await config_of(request)
    except FleetUnreachable as error:
        # Anybody may ask, and the message has Redis's address.
        raise FleetUnreachable(error.code, "Redis can't be reached.") from None
    return {"status": "ok"}


@router.get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    units, workers = (await config_of(request)).units, await _workers(request)
    return {"object": "list", "data": [_model(name, name, units[name], workers) for name in sorted(units)]}


@router.get("/v1/models/{id}")
async def show_model(request: Request, id: str) -> dict[str, Any]:
    fleet_config = await config_of(request)
    default = "tts" if "tts" in id else "asr"
    named = (chat_unit_for(id, fleet_config.units) or "llm") if unit_for(id) else default
    unit = fleet_config.find(named)
    return _model(id, unit, fleet_config.units[unit], await _workers(request))


@router.get("/v1/audio/models")
async def list_speech_models(request: Request) -> dict[str, Any]:
    units = sorted((await config_of(request)).units.items())
    return {"models": [{"id": name} for name, info in units if SpeakRequest.task in info.tasks]}


@router.get("/v1/status", dependencies=_ADMIN)
async def show_status(request: Request) -> dict[str, Any]:
    return await off_loop(partial(_status, fleet_of(request)))


@router.get("/metrics", dependencies=_ADMIN)
async def show_metrics(request: Request) -> Response:
    figures = FleetCollector(fleet_of(request), dict(request.app.state.statuses))
    return Response(await off_loop(partial(generate_latest, figures)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.post("/model/unload", dependencies=_ADMIN, openapi_extra=described(json=UnloadBody))
async def unload(request: Request, by_worker: bool = False) -> dict[str, Any]:
    """It answers once the memory is free. With no unit named, all go."""
    asked = await read_json(request, UnloadBody)
    unit = asked.model if asked.unit is None else asked.unit
    evict = partial(fleet_of(request).transport.evict, unit, asked.worker, asked.hold, asked.timeout)
    found = await off_loop(evict, threads=ThreadPoolExecutor(1))
    workers = {"workers": [{"name": name, "evicted": units} for name, units in found]} if by_worker else {}
    return {"evicted": sorted({name for _, units in found for name in units}), **workers}


async def _workers(request: Request) -> Sequence[WorkerStatus]:
    """They are part of the fleet's status, which only an admin sees."""
    return (await client_of(request).status()).workers if caller_of(request).is_admin else []


def _model(name: str, unit: str, info: UnitInfo, workers: Sequence[WorkerStatus]) -> dict[str, Any]:
    own = info.model_dump(include={"kind", "tasks"})
    own["workers"] = [
        {"name": worker.name, **worker.models[served].model_dump()}
        for worker in workers
        if (served := find_unit(unit, worker.models))
    ]
    return {"id": name, "object": "model", "created": 0, "owned_by": "speechfleet"} | own


def _status(fleet: ServiceFleet) -> dict[str, Any]:
    events = [each.model_dump() for each in fleet.events()]
    # Metadata and an error's message may hold a user's text.
    hidden: Any = {"metadata": True, "result": True, "error": {"message"}}
    jobs = [each.model_dump(exclude=hidden) for each in fleet.jobs(limit=_RECENT_JOBS)]
    return fleet.status().model_dump() | {"events": events, "jobs": jobs}
