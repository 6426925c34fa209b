"""Counting a key's live sessions across all gateways, for its quotas."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from speechfleet.client.event_loop import off_loop
from speechfleet.client.service import ServiceFleet
from speechfleet.contract.errors import FleetError
from speechfleet.store.jobs.usage import SESSION_SECONDS


@asynccontextmanager
async def counted_session(fleet: ServiceFleet) -> AsyncIterator[None]:
    """Count one session during the block. Raises FleetBusy if the caller's key may open no more."""
    if not fleet.caller.quotas.session_quota:
        yield
        return
    token = uuid.uuid4().hex
    await off_loop(partial(fleet.open_session, token))
    renewing = asyncio.create_task(_keep_renewing(fleet, token))
    try:
        yield
    finally:
        renewing.cancel()
        with suppress(FleetError):  # The session then expires by itself.
            await off_loop(partial(fleet.close_session, token))


async def _keep_renewing(fleet: ServiceFleet, token: str) -> None:
    while True:
        await asyncio.sleep(SESSION_SECONDS / 3)
        with suppress(FleetError):
            await off_loop(partial(fleet.renew_session, token))
