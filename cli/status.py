"""`status` and `evict`."""

import time
from contextlib import nullcontext

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table

from speechfleet.cli.session import Session
from speechfleet.cli.terminal import emit, printable, say
from speechfleet.contract.errors import FleetUnreachable
from speechfleet.contract.names import find_unit
from speechfleet.contract.settings import ResidencySettings
from speechfleet.contract.sizes import format_size
from speechfleet.contract.status import FleetStatus, ResidentUnit, UnitModel, WorkerStatus

_WATCH_SECONDS = 1


def show_status(*, as_json: bool, watch: bool) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    is_live = watch and console.is_terminal and not as_json
    with (
        Session("guest") as session,
        Live(console=console, auto_refresh=False) if is_live else nullcontext() as live,
    ):
        status = session.status()
        while True:
            if as_json:
                emit(status.model_dump_json() + "\n")
            elif live:
                live.update(_tables(status), refresh=True)
            else:
                console.print(_tables(status))
            if not watch:
                return
            status = _next_status(session)


def _next_status(session: Session) -> FleetStatus:
    """The next status. `--watch` waits out an outage."""
    told = False
    while True:
        time.sleep(_WATCH_SECONDS)
        try:
            return session.status()
        except FleetUnreachable as error:
            if not told:
                say(f"Waiting: {error.message}")
            told = True


def evict(unit: str | None, worker: str | None, hold: float, timeout: float | None) -> None:
    with Session("guest") as session:
        evicted = session._evict(unit, worker, hold, timeout)
    emit("".join(f"{name}: evicted {', '.join(units)}\n" for name, units in evicted if units))
    if not any(units for _, units in evicted):
        say("Nothing was resident." if evicted else "No worker is running for that.")


def _tables(status: FleetStatus) -> RenderableType:
    workers = _table("Worker", "Device", "State", "Used", "Free", "Total", "Policy")
    resident = _table("Worker", "Unit", "Size", "State")
    notes = []
    for worker in status.workers:
        memory = worker.memory
        sizes = map(format_size, (memory.used, memory.free, memory.total)) if memory else "???"
        workers.add_row(worker.name, worker.device, _worker_state(worker), *sizes, _policy(worker.policy))
        for unit in worker.resident:
            resident.add_row(
                worker.name, unit.unit, format_size(unit.bytes), _unit_state(unit, worker, status)
            )
        if (cache := worker.speaker_cache).entries or cache.misses:
            budget = f" of {format_size(cache.budget)}" if cache.budget else ""
            notes.append(
                f"Speaker cache on {worker.name}: entries {cache.entries}, {format_size(cache.bytes)}{budget}, "
                f"hits {cache.hits}, misses {cache.misses}."
            )
        if worker.fault:
            notes.append(printable(f"{worker.name}: {worker.fault}"))
    queues = _table("Unit", "Waiting", "Served by", "Model")
    for name, waiting in status.queues.items():
        serving: dict[str, list[str]] = {}
        for worker in status.workers:
            if served := find_unit(name, worker.units):
                serving.setdefault(_model(worker.models.get(served)), []).append(worker.name)
        for number, (model, names) in enumerate(serving.items() or [("", ["nobody"])]):
            queues.add_row(name, "" if number else str(waiting), ", ".join(names), model)
    if limits := status.admission.limits:
        counts = status.admission.counts.model_dump()
        levels = [
            f"{name} {counts[name.removeprefix('max_')]}/{limit}"
            + (" (blocking)" if name in status.admission.blocking else "")
            for name, limit in limits.items()
        ]
        notes.append(f"Admission: {', '.join(levels)}; {status.admission.waiting} in line.")
    if not status.beat:
        notes.append("No beat is running, so idle units stay loaded. Start one: speechfleet beat")
    parts: list[RenderableType] = [workers if status.workers else "No worker is running.", ""]
    parts += [resident, ""] if resident.rows else []
    return Group(*parts, queues, *([""] if notes else []), *notes)


def _table(*headers: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold", no_wrap=header in ("Used", "Free", "Total", "Size"))
    return table


def _model(unit: UnitModel | None) -> str:
    return "?" if unit is None else "@".join(filter(None, (unit.model, unit.revision)))


def _worker_state(worker: WorkerStatus) -> str:
    if not worker.healthy:
        return "unhealthy"
    if worker.loading:
        return f"loading {worker.loading}"
    if worker.paused_for:
        return f"handed over, {worker.paused_for:.0f} s"
    return "busy" if any(unit.busy for unit in worker.resident) else "idle"


def _unit_state(unit: ResidentUnit, worker: WorkerStatus, status: FleetStatus) -> str:
    limit = f" of {unit.idle_seconds:g}" if unit.idle_seconds and not (unit.pinned or unit.kept) else ""
    marks = {
        "pinned": unit.pinned,
        "held": unit.unit in status.holds,
        "kept warm": unit.kept and unit.unit not in status.holds,
        f"on {unit.device}": unit.device != worker.device,
    }
    state = "in use" if unit.busy else f"idle {unit.idle_for:.0f}{limit} s"
    return ", ".join([state, *(mark for mark, applies in marks.items() if applies)])


def _policy(policy: ResidencySettings) -> str:
    limits = [f"max_units {policy.max_units or 'off'}" if policy.coload else "coload off"]
    limits.append(f"idle {policy.idle_seconds:g} s" if policy.idle_seconds else "never idle")
    for name in ("max_bytes", "min_free_bytes"):
        if isinstance(size := getattr(policy, name), int) and size:
            limits.append(f"{name} {format_size(size)}")
    return ", ".join(limits)
