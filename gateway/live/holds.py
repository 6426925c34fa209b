"""One hold on a unit for all of a process's live sessions, since each hold costs a thread and wakes a worker."""

import asyncio
from functools import cache

from speechfleet.client import Hold
from speechfleet.client.event_loop import off_loop
from speechfleet.client.service import AsyncServiceFleet


class SharedHold:
    """Holds a unit from the first `join` to the last `leave`."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._holds: list[Hold] = []
        self._sessions = 0

    async def join(self, client: AsyncServiceFleet) -> None:
        # Sessions that start together may each take a hold. With a lock, they would fail one by one in an outage.
        if not self._holds:
            hold = await client.hold(self._unit)
            self._holds.append(hold)
        self._sessions += 1

    async def leave(self) -> None:
        self._sessions -= 1
        if not self._sessions:
            holds = self._holds
            self._holds = []
            # A release that was cancelled before it began would leave its hold renewing for ever.
            await asyncio.shield(asyncio.gather(*(off_loop(hold.release) for hold in holds)))


@cache
def shared_hold(unit: str) -> SharedHold:
    return SharedHold(unit)
