"""The routes about the caller: what its client needs to know, what it has used, and the units that it holds."""

from datetime import date
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request

from speechfleet.client.event_loop import off_loop
from speechfleet.contract.status import ClientConfig
from speechfleet.gateway.context import (
    blocking_client_of,
    caller_of,
    client_of,
    fleet_config_of,
    input_roots_of,
    settings_of,
)

router = APIRouter()

HoldToken = Annotated[str, Path(pattern="^[0-9a-f]{32}$")]


@router.get("/v1/config")
async def show_config(request: Request) -> ClientConfig:
    """Show the key's name and rights, the fleet's units, and the URLs at which it may name audio."""
    roots, _storage = await input_roots_of(request)
    # Local roots are left out, since a caller may name only URLs. So are URLs with credentials in them.
    urls = [root for root in roots if "://" in root and not root.startswith("file:") and "@" not in root]
    caller = caller_of(request)
    units = (await fleet_config_of(request)).units
    config = ClientConfig(key=caller.name, units=units, input_roots=urls, is_admin=caller.is_admin)
    config.requests_per_minute = caller.quotas.requests_per_minute
    if caller.is_admin:
        config.flower_url = settings_of(request).flower_url or None
    return config


@router.get("/v1/usage")
async def show_usage(
    request: Request, since: date | None = None, until: date | None = None
) -> dict[str, Any]:
    """Show what the key has used of each unit on each day. An admin sees every key's usage."""
    return {"usage": await client_of(request).usage(since=since, until=until)}


@router.put("/v1/holds/{token}")
async def renew_hold(request: Request, token: HoldToken, unit: str, new: bool = False) -> dict[str, str]:
    """Keep a unit loaded for the next 8 s. With `new`, a worker also loads it now."""
    transport = blocking_client_of(request).transport
    return {"unit": await off_loop(partial(transport.renew_hold, unit, token, is_new=new))}


@router.delete("/v1/holds/{token}")
async def end_hold(request: Request, token: HoldToken, unit: str) -> dict[str, str]:
    """End a hold, so that its unit may be evicted again."""
    await off_loop(partial(blocking_client_of(request).transport.end_hold, unit, token))
    return {"unit": unit}
