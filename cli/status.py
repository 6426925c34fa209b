"""`status`."""

import time
from collections.abc import Iterator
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

_WATCH_INTERVAL_SECONDS = 1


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
    """Sleep, and read the status again. `--watch` waits through an outage, where a single `status` would fail."""
    has_warned = False
    while True:
        time.sleep(_WATCH_INTERVAL_SECONDS)
        try:
            return session.status()
        except FleetUnreachable as error:
            if not has_warned:
                say(f"Waiting: {error.message}")
            has_warned = True


def _tables(status: FleetStatus) -> RenderableType:
    sections: list[RenderableType] = [
        _workers_table(status) if status.workers else "No worker is running.",
        "",
    ]
    resident = _resident_table(status)
    if resident.rows:
        sections += [resident, ""]
    sections.append(_queues_table(status))
    if notes := list(_notes(status)):
        sections += ["", *notes]
    return Group(*sections)


def _workers_table(status: FleetStatus) -> Table:
    table = _table("Worker", "Device", "State", "Used", "Free", "Total", "Policy")
    for worker in status.workers:
        memory = worker.memory
        sizes = map(format_size, (memory.used, memory.free, memory.total)) if memory else ("?", "?", "?")
        table.add_row(worker.name, worker.device, _worker_state(worker), *sizes, _policy(worker.policy))
    return table


def _resident_table(status: FleetStatus) -> Table:
    table = _table("Worker", "Unit", "Size", "State")
    for worker in status.workers:
        for unit in worker.resident:
            table.add_row(worker.name, unit.unit, format_size(unit.bytes), _unit_state(unit, worker, status))
    return table


def _queues_table(status: FleetStatus) -> Table:
    """A row for each unit, and a further row for each other model that some worker has for that unit."""
    table = _table("Unit", "Waiting", "Served by", "Model")
    for name, waiting in status.queues.items():
        workers_by_model: dict[str, list[str]] = {}
        for worker in status.workers:
            if served := find_unit(name, worker.units):
                workers_by_model.setdefault(_model(worker.models.get(served)), []).append(worker.name)
        if not workers_by_model:
            table.add_row(name, str(waiting), "nobody", "")
        for index, (model, workers) in enumerate(workers_by_model.items()):
            table.add_row(name, "" if index else str(waiting), ", ".join(workers), model)
    return table


def _notes(status: FleetStatus) -> Iterator[str]:
    for worker in status.workers:
        cache = worker.speaker_cache
        if cache.entries or cache.misses:
            budget = f" of {format_size(cache.budget)}" if cache.budget else ""
            yield (
                f"Speaker cache on {worker.name}: entries {cache.entries}, {format_size(cache.bytes)}{budget}, "
                f"hits {cache.hits}, misses {cache.misses}."
            )
        if worker.fault:
            yield printable(f"{worker.name}: {worker.fault}")
    admission = status.admission
    if admission.limits:
        counts = admission.counts.model_dump()
        levels = []
        for name, limit in admission.limits.items():
            blocking = " (blocking)" if name in admission.blocking else ""
            levels.append(f"{name} {counts[name.removeprefix('max_')]}/{limit}{blocking}")
        yield f"Admission: {', '.join(levels)}; {admission.waiting} in line."
    if not status.beat:
        yield "No beat is running, so idle units stay loaded. Start one: speechfleet beat"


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
        size = getattr(policy, name)
        if isinstance(size, int) and size:
            limits.append(f"{name} {format_size(size)}")
    return ", ".join(limits)
