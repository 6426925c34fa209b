"""`evict`."""

from speechfleet.cli.session import Session
from speechfleet.cli.terminal import emit, say


def run_evict(unit: str | None, worker: str | None, hold: float, timeout: float | None) -> None:
    with Session("guest") as session:
        evicted = session._evict_by_worker(unit, worker, hold, timeout)
    emit("".join(f"{name}: evicted {', '.join(units)}\n" for name, units in evicted if units))
    if not any(units for _, units in evicted):
        say("Nothing was resident." if evicted else "No worker is running for that.")
