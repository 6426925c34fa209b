"""`doctor` and `pull`."""

import importlib.util
import subprocess
import sys
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path

from speechfleet.cli.session import Session
from speechfleet.cli.terminal import emit, emit_json_list, printable, usage_error
from speechfleet.client.transports.direct import DirectTransport
from speechfleet.client.transports.uploads import mounted_storage
from speechfleet.contract.errors import FleetError, FleetUnreachable
from speechfleet.contract.findings import Finding, Level
from speechfleet.contract.kinds import describe_units
from speechfleet.contract.names import find_unit
from speechfleet.contract.settings import Settings
from speechfleet.contract.status import FleetStatus
from speechfleet.contract.urls import without_secrets
from speechfleet.host.settings_loader import load_settings
from speechfleet.scheduler.routing import read_queue_name
from speechfleet.store import keys
from speechfleet.store.files.storage import filesystem, open_stored, storage_errors, write_stored
from speechfleet.store.fleet.config import FleetConfig
from speechfleet.store.fleet.declaration import describe_disagreement
from speechfleet.store.fleet.presence import Presence
from speechfleet.store.jobs.messages import read_dead_letters
from speechfleet.store.redis.client import Redis, connect, redis_errors
from speechfleet.store.redis.unsafe_settings import find_full_memory, find_unsafe_settings

#: The search for misspelt queues stops after about a million Redis keys.
_MAX_SCAN_CALLS = 500
_KEYS_PER_SCAN = 2_000
_NO_ENGINES = "This install has no engines. Install speechfleet with its `worker` extra."


def pull(wanted: Sequence[str]) -> int:
    settings = load_settings()
    names = [_local_config(settings).find(name) for name in wanted]
    if not _has_engines():
        raise usage_error(_NO_ENGINES)
    return _print_findings(_run_provision("pull", names or list(settings.units)), as_json=False)


def doctor(*, as_json: bool) -> int:
    settings = load_settings()
    findings = _check_through_gateway(settings) if settings.gateway_url else _check_directly(settings)
    return _print_findings(findings, as_json=as_json)


def _print_findings(findings: Iterable[Finding], *, as_json: bool) -> int:
    """Print each finding as it comes. Returns the exit status, which is 3 if the fleet can't be reached."""
    found = []
    for each in findings:
        found.append(each)
        if not as_json:
            fix = f"      Fix: {each.fix}\n" if each.fix else ""
            emit(printable(f"{each.level.upper():<5} {each.subject}: {each.message}\n{fix}"))
    if as_json:
        emit_json_list(found)
    failed = {each.subject for each in found if each.level == "fail"}
    if failed & {"Redis", "gateway"}:
        return 3
    return 1 if failed else 0


def _check_through_gateway(settings: Settings) -> Iterator[Finding]:
    """The few checks that are possible on a machine that reaches only the gateway."""
    with Session() as session:
        try:
            owner = session.transport.owner()
        except FleetError as error:
            if error.code == "invalid_api_key":
                subject, fix = "key", "Check api_key."
            else:
                subject, fix = "gateway", "Check gateway_url. It needs https:// if the gateway has TLS."
            yield Finding(level="fail", subject=subject, message=error.message, fix=fix)
            return
        key = f", and knows the key as {owner}" if owner else ""
        yield Finding(level="ok", subject="gateway", message=f"answers at {settings.gateway_url}{key}")
        try:
            yield from _check_workers(session.status())
        except FleetError as error:
            yield Finding(level="note", subject="workers", message=error.message)


def _check_directly(settings: Settings) -> Iterator[Finding]:
    fleet_config = _local_config(settings)
    try:
        with closing(DirectTransport(settings, None, "guest")) as transport, transport.errors():
            status = transport.status()
            fleet_config = transport.fleet_config()
            yield from _check_redis(transport.url, transport.redis)
            yield from _check_workers(status)
            yield from _check_workers_agree(transport.redis)
            yield from _check_queues(status, transport.redis)
            yield from _check_dead_letters(transport.redis)
        if url := settings.result_url:
            with redis_errors(url), connect(url, retries=1) as results:
                results.ping()
                yield from _check_redis(url, results)
    except FleetUnreachable as error:
        if settings.redis_url or settings.result_url:
            yield Finding(
                level="fail", subject="Redis", message=error.message, fix="Start it, or check redis_url."
            )
        else:
            message = "No fleet is running, so each command starts one of its own."
            yield Finding(
                level="note", subject="Redis", message=message, fix="To keep one running: speechfleet up"
            )
    yield _check_storage(fleet_config)
    if _has_engines():
        yield from _run_provision("check", list(settings.units))
    else:
        level: Level = "note" if settings.redis_url else "fail"
        yield Finding(level=level, subject="device", message=_NO_ENGINES)


def _check_redis(url: str, redis: Redis) -> Iterator[Finding]:
    yield Finding(level="ok", subject="Redis", message=f"answers at {without_secrets(url)}")
    if full := find_full_memory(redis):
        fix = "Raise maxmemory. New jobs are refused once 90% of it is used."
        yield Finding(level="fail", subject="Redis's memory", message=full, fix=fix)
    for risk in find_unsafe_settings(redis):
        message, _, fix = risk.rpartition(". ")
        yield Finding(level="note", subject="Redis", message=f"{message}.", fix=fix)


def _check_workers(status: FleetStatus) -> Iterator[Finding]:
    if not status.workers:
        yield Finding(level="fail", subject="workers", message="None is running.", fix="speechfleet worker")
    for worker in status.workers:
        subject = f"worker {worker.name}"
        if worker.fault:
            yield Finding(
                level="fail", subject=subject, message=worker.fault, fix="Check nvidia-smi on its machine."
            )
        else:
            yield Finding(level="ok", subject=subject, message=f"runs on {worker.device}")
    if status.beat:
        yield Finding(level="ok", subject="beat", message="is running")
    else:
        message = "None is running, so idle units stay loaded."
        yield Finding(level="fail", subject="beat", message=message, fix="speechfleet beat")


def _check_workers_agree(redis: Redis) -> Iterator[Finding]:
    workers = [worker.identity for worker in Presence(redis).workers()]
    for setting in dict.fromkeys(chain.from_iterable(worker.shared for worker in workers)):
        if message := describe_disagreement(setting, workers):
            level: Level = "note" if setting == "input_roots" else "fail"
            yield Finding(
                level=level, subject="settings", message=message, fix=f"Give all the same {setting}."
            )
    for unit in dict.fromkeys(chain.from_iterable(worker.models for worker in workers)):
        if len({worker.models[unit].model_dump_json() for worker in workers if unit in worker.models}) > 1:
            message = f"Workers have different models for {unit}, so one job may use several."
            yield Finding(
                level="note", subject="settings", message=message, fix="speechfleet status names them."
            )


def _check_dead_letters(redis: Redis) -> Iterator[Finding]:
    letters = read_dead_letters(redis)
    for (queue, reason), count in Counter((each.queue, each.reason) for each in letters).items():
        yield Finding(
            level="note",
            subject="dead letters",
            message=f"{count} set aside from {queue}, as no job. {reason}",
            fix=f"Fix the producer. The entries are in the list {keys.DEAD_LETTERS}, which you may delete.",
        )


def _check_queues(status: FleetStatus, redis: Redis) -> Iterator[Finding]:
    served = list(chain.from_iterable(worker.units for worker in status.workers))
    unserved = {unit: count for unit, count in status.queues.items() if not find_unit(unit, served)}
    for unit, count in unserved.items():
        if count:
            message = f"{count:,} jobs wait for {unit}, and no worker serves it."
            yield Finding(
                level="fail", subject="queues", message=message, fix=f"speechfleet worker --units {unit}"
            )
    idle = ",".join(unit for unit, count in unserved.items() if not count)
    if status.workers and idle:
        message = f"No worker serves {idle}, so a job there would wait."
        yield Finding(
            level="note", subject="queues", message=message, fix=f"speechfleet worker --units {idle}"
        )
    strays = [name for name in _queue_names(redis) if not _is_a_units_queue(name, status)]
    for name in strays:
        message = f"{redis.llen(name):,} messages wait in {name}, which is no unit's queue."
        fix = "Add that unit to the settings, or fix its producer's `queue`."
        yield Finding(level="fail", subject="queues", message=message, fix=fix)
    if not (unserved or strays):
        yield Finding(level="ok", subject="queues", message="are all served")


def _is_a_units_queue(name: str, status: FleetStatus) -> bool:
    parsed = read_queue_name(name)
    return bool(parsed and find_unit(parsed[0], status.queues))


def _queue_names(redis: Redis) -> list[str]:
    cursor = 0
    names = set()
    for _ in range(_MAX_SCAN_CALLS):
        cursor, found = redis.scan(cursor, f"{keys.QUEUE}*", _KEYS_PER_SCAN, "list")
        names.update(found)
        if not cursor:
            break
    return sorted(name for name in names if name.isprintable())


def _check_storage(fleet_config: FleetConfig) -> Finding:
    url = f"{fleet_config.storage_url.rstrip('/')}/doctor-{uuid.uuid4().hex}"
    try:
        mounted_storage(fleet_config)
        write_stored(url, [b"probe"])
        with storage_errors("read and delete", url):
            with open_stored(url) as file:
                file.read()
            files, path = filesystem(url)
            files.rm_file(path)
    except FleetError as error:
        with suppress(OSError):
            Path(url).unlink()
        fix = "Check storage_url, and its mount or its credentials."
        return Finding(level="fail", subject="storage", message=error.message, fix=fix)
    return Finding(
        level="ok", subject="storage", message=f"{without_secrets(fleet_config.storage_url)} can be written"
    )


def _local_config(settings: Settings) -> FleetConfig:
    return FleetConfig(describe_units(settings.units), settings.storage, False, settings.admission)


def _has_engines() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def _run_provision(action: str, names: Sequence[str]) -> Iterator[Finding]:
    """Run the model checks or downloads in a subprocess, since a command never imports a worker's code."""
    command = [sys.executable, "-P", "-m", "speechfleet.worker.device.provision", action, *names]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        try:
            yield from (
                Finding.model_validate_json(line) for line in process.stdout if line.startswith(b'{"level"')
            )
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        yield Finding(
            level="fail", subject="models", message=f"The {action} ended with status {process.returncode}."
        )
