"""The routes for operators: health checks, status, metrics, and unloading units to free a device."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import Response

from speechfleet.client.event_loop import off_loop
from speechfleet.client.service import ServiceFleet
from speechfleet.contract.errors import FleetUnreachable
from speechfleet.contract.limits import MAX_HOLD_SECONDS, MAX_WAIT_SECONDS
from speechfleet.gateway.access import ADMIN_ONLY
from speechfleet.gateway.bodies import openapi_body, read_json
from speechfleet.gateway.context import blocking_client_of, fleet_config_of
from speechfleet.gateway.native.metrics import FleetCollector

router = APIRouter()

_MAX_JOBS_IN_STATUS = 20


class UnloadBody(BaseModel):
    # Unknown fields are refused, since a misspelt `unit` would otherwise unload every unit.
    model_config = ConfigDict(extra="forbid")

    unit: str | None = None
    model: str | None = None
    worker: str | None = None
    hold: float = Field(default=0, ge=0, le=MAX_HOLD_SECONDS)
    timeout: float = Field(default=300, ge=0, le=MAX_WAIT_SECONDS)


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz")
async def is_alive() -> dict[str, str]:
    """Check that the gateway runs."""
    return {"status": "ok"}


@router.head("/readyz", include_in_schema=False)
@router.get("/readyz")
async def is_ready(request: Request) -> dict[str, str]:
    """Check that a job would be accepted, which needs Redis but no worker."""
    try:
        await fleet_config_of(request)
    except FleetUnreachable as error:
        # The error's message is replaced, since it has Redis's address and this route needs no key.
        raise FleetUnreachable(error.code, "Redis can't be reached.") from None
    return {"status": "ok"}


@router.get("/v1/status", dependencies=ADMIN_ONLY)
async def show_status(request: Request) -> dict[str, Any]:
    """Show the workers, the queues, and the latest loads, evictions and jobs. For admins."""
    return await off_loop(partial(_read_status, blocking_client_of(request)))


@router.get("/metrics", dependencies=ADMIN_ONLY)
async def show_metrics(request: Request) -> Response:
    """Give the fleet's metrics in Prometheus's format. For admins."""
    collector = FleetCollector(blocking_client_of(request), request.app.state.status_counts.totals())
    return Response(await off_loop(partial(generate_latest, collector)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.post("/model/unload", dependencies=ADMIN_ONLY, openapi_extra=openapi_body(json=UnloadBody))
async def unload(request: Request, by_worker: bool = False) -> dict[str, Any]:
    """Evict a unit, or every unit if none is named. The response comes once the memory is free."""
    body = await read_json(request, UnloadBody)
    unit = body.model if body.unit is None else body.unit
    evict = partial(blocking_client_of(request).transport.evict, unit, body.worker, body.hold, body.timeout)
    # An eviction may wait for minutes, so it gets its own thread and leaves the shared pools free.
    evictions = await off_loop(evict, threads=ThreadPoolExecutor(1))
    evicted = set[str]().union(*(units for _, units in evictions))
    response: dict[str, Any] = {"evicted": sorted(evicted)}
    if by_worker:
        response["workers"] = [{"name": worker, "evicted": units} for worker, units in evictions]
    return response


def _read_status(fleet: ServiceFleet) -> dict[str, Any]:
    events = [event.model_dump() for event in fleet.events()]
    # A job's metadata, result and error message may all hold a user's text, so the status leaves them out.
    private: Any = {"metadata": True, "result": True, "error": {"message"}}
    jobs = [job.model_dump(exclude=private) for job in fleet.jobs(limit=_MAX_JOBS_IN_STATUS)]
    return fleet.status().model_dump() | {"events": events, "jobs": jobs}
