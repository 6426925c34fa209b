"""The program that `pull` and `doctor` run, since the CLI may not import a worker. It prints one `Finding` per line."""

import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from speechfleet.contract.errors import FleetError
from speechfleet.contract.findings import Finding
from speechfleet.contract.kinds import KINDS
from speechfleet.contract.settings import Settings
from speechfleet.contract.sizes import format_size
from speechfleet.contract.units import UnitSettings
from speechfleet.host.gpus import gpu_of, gpus
from speechfleet.host.settings_loader import load_settings
from speechfleet.worker.device.loading import unit_specs
from speechfleet.worker.device.placement import choice as placement
from speechfleet.worker.jobs.errors import naming_missing_extra
from speechfleet.worker.models.loading import fetch_unit, load_unit
from speechfleet.worker.residency.faults import describe
from speechfleet.worker.residency.probes import release_caches


class _NeedsDownload(Exception):
    """Raised by `check` to stop a fetch that would download something. The message names the download."""


def pull(settings: Settings, names: Sequence[str]) -> Iterator[Finding]:
    printed = set()

    def announce(activity: str, progress: float | None) -> None:
        line = activity if progress is None else f"{activity}, {int(progress * 10) * 10}%"
        if activity and line not in printed:
            printed.add(line)
            print(line, file=sys.stderr, flush=True)

    for name in names:
        unit = settings.units[name]
        try:
            with naming_missing_extra(KINDS[unit.kind].extra):
                context = unit_specs.load_context(settings, placement.place_unit(unit, settings), announce)
                fetch_unit(unit, context)
                if KINDS[unit.kind].converts and context.engine:
                    load_unit(unit, replace(context, awaits_compiling=True)).close()
                    release_caches()
        except Exception as error:
            yield Finding(level="fail", subject=name, message=describe(error))
        else:
            yield Finding(
                level="ok",
                subject=name,
                message="is ready" if KINDS[unit.kind].engines else "has nothing to fetch",
            )


def check(settings: Settings, names: Sequence[str]) -> Iterator[Finding]:
    device = placement.machine_device(settings.device)
    try:
        if not placement.exists(device):
            raise FleetError(
                "device_failed",
                f"{device} is set, and this machine has {len(gpus())} CUDA devices.",
            )
        memory = unit_specs.probe_for(device).memory()
    except FleetError as error:
        yield Finding(
            level="fail", subject="device", message=error.message, fix="Check nvidia-smi, or set `device`."
        )
        return
    title = device
    if gpu := gpu_of(device):
        title = f"{device} ({gpu.name})"
    elif device == "mps":
        title = "mps (Apple's GPU, which shares the main memory)"
    yield Finding(level="ok", subject="device", message=f"{title}, with {format_size(memory.free)} free")
    for name in names:
        yield from _check_unit(settings, name, settings.units[name])


def _check_unit(settings: Settings, name: str, unit: UnitSettings) -> Iterator[Finding]:
    def refuse_download(activity: str, _: float | None) -> None:
        if activity.startswith("downloading"):
            raise _NeedsDownload(activity.partition(" ")[2])

    subject = f"unit {name}"
    placed = placement.place_unit(unit, settings)
    try:
        with naming_missing_extra(KINDS[unit.kind].extra):
            fetch_unit(unit, unit_specs.load_context(settings, placed, refuse_download))
    except _NeedsDownload as missing:
        message = f"lacks {missing}, which the first job to need it downloads."
        yield Finding(level="note", subject=subject, message=message, fix=f"speechfleet pull {name}")
    except Exception as error:
        yield Finding(
            level="fail",
            subject=subject,
            message=describe(error),
            fix=f"Fix [units.{name}], or the installation.",
        )
    else:
        if not (placed.obstacle or placed.passed_over):
            engine = f" with {placed.engine}" if placed.engine else ""
            yield Finding(level="ok", subject=subject, message=f"{unit.title}, on {placed.device}{engine}")
    if placed.obstacle:
        message = f"can't use {placed.device}, since {placed.obstacle}"
        yield Finding(
            level="fail", subject=subject, message=message, fix="Fix that, or set the unit's `device`."
        )
    elif placed.passed_over:
        where = "on the CPU" if placed.device == "cpu" else f"with {placed.engine}"
        yield Finding(level="note", subject=subject, message=f"runs {where}, since {placed.passed_over}")


if __name__ == "__main__":
    logging.getLogger(placement.__name__).setLevel(logging.ERROR)
    # A library's own prints must not mix with the findings.
    findings_file, sys.stdout = sys.stdout, sys.stderr
    action = {"pull": pull, "check": check}[sys.argv[1]]
    for finding in action(load_settings(), sys.argv[2:]):
        print(finding.model_dump_json(), file=findings_file, flush=True)
