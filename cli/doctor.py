"""`doctor` and `pull`."""

import importlib.util
import subprocess
import sys
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from speechfleet.cli.session import Session
from speechfleet.cli.terminal import emit, printable, usage_error
from speechfleet.client.transports.direct import DirectTransport
from speechfleet.client.transports.uploads import storage_of
from speechfleet.contract.errors import FleetError, FleetUnreachable
from speechfleet.contract.findings import Finding, Level
from speechfleet.contract.kinds import describe_units
from speechfleet.contract.names import find_unit
from speechfleet.contract.settings import Settings
from speechfleet.contract.status import FleetStatus
from speechfleet.host.settings_loader import load_settings
from speechfleet.scheduler.routing import read_queue_name
from speechfleet.store import keys
from speechfleet.store.files.storage import filesystem, open_stored, storage_errors, write_stored
from speechfleet.store.fleet.config import FleetConfig
from speechfleet.store.fleet.declaration import describe_disagreement
from speechfleet.store.fleet.presence import Presence
from speechfleet.store.jobs.messages import read_dead_letters
from speechfleet.store.redis.client import Redis, connect, redis_errors, without_secrets
from speechfleet.store.redis.unsafe_settings import find_full_memory, find_unsafe_settings

#: The search for misspelt queues looks at about a million keys, and no more.
_SCAN_STEPS, _SCAN_KEYS = 500, 2_000
_NO_ENGINES = "This install has no engines. Install speechfleet with its `worker` extra."


def pull(wanted: Sequence[str]) -> int:
    settings = load_settings()
    names = [_own_config(settings).find(name) for name in wanted]
    if not _has_engines():
        raise usage_error(_NO_ENGINES)
    return _show(_provision("pull", names or list(settings.units)), as_json=False)


def doctor(*, as_json: bool) -> int:
    settings = load_settings()
    return _show(_of_gateway(settings) if settings.gateway_url else _findings(settings), as_json=as_json)


def _show(findings: Iterable[Finding], *, as_json: bool) -> int:
    """Returns the exit status."""
    found = []
    for each in findings:
        found.append(each)
        if not as_json:
            fix = f"      Fix: {each.fix}\n" if each.fix else ""
            emit(printable(f"{each.level.upper():<5} {each.subject}: {each.message}\n{fix}"))
    if as_json:
        emit(f"[{','.join(each.model_dump_json() for each in found)}]\n")
    failed = {each.subject for each in found if each.level == "fail"}
    return 3 if failed & {"Redis", "gateway"} else int(bool(failed))


def _of_gateway(settings: Settings) -> Iterator[Finding]:
    """All that a machine which has only the gateway can check."""
    with Session() as session:
        try:
            owner = session.transport.owner()
        except FleetError as error:
            subject, setting = (
                ("key", "api_key") if error.code == "invalid_api_key" else ("gateway", "gateway_url")
            )
            yield Finding(level="fail", subject=subject, message=error.message, fix=f"Mend {setting}.")
            return
        key = f", and knows the key as {owner}" if owner else ""
        yield Finding(level="ok", subject="gateway", message=f"answers at {settings.gateway_url}{key}")
        try:
            yield from _of_workers(session.status())
        except FleetError as error:
            yield Finding(level="note", subject="workers", message=error.message)


def _findings(settings: Settings) -> Iterator[Finding]:
    fleet_config = _own_config(settings)
    try:
        with closing(DirectTransport(settings, None, "guest")) as transport, transport.errors():
            status, fleet_config = transport.status(), transport.fleet_config()
            yield from _of_redis(transport.url, transport.redis)
            yield from _of_workers(status)
            yield from _of_disagreements(transport.redis)
            yield from _of_queues(status, transport.redis)
            yield from _of_dead_letters(transport.redis)
        if url := settings.result_url:
            with redis_errors(url), connect(url, retries=1) as results:
                results.ping()
                yield from _of_redis(url, results)
    except FleetUnreachable as error:
        if settings.redis_url or settings.result_url:
            yield Finding(
                level="fail", subject="Redis", message=error.message, fix="Start it, or mend redis_url."
            )
        else:
            message = "No fleet is running, so each command starts one of its own."
            yield Finding(
                level="note", subject="Redis", message=message, fix="To keep one running: speechfleet up"
            )
    yield _of_storage(fleet_config)
    if _has_engines():
        yield from _provision("check", list(settings.units))
    else:
        level = "note" if settings.redis_url else "fail"
        yield Finding.model_validate({"level": level, "subject": "device", "message": _NO_ENGINES})


def _of_redis(url: str, redis: Redis) -> Iterator[Finding]:
    yield Finding(level="ok", subject="Redis", message=f"answers at {without_secrets(url)}")
    if full := find_full_memory(redis):
        fix = "Raise maxmemory. New jobs are refused from nine tenths of it on."
        yield Finding(level="fail", subject="Redis's memory", message=full, fix=fix)
    for risk in find_unsafe_settings(redis):
        message, _, fix = risk.rpartition(". ")
        yield Finding(level="note", subject="Redis", message=f"{message}.", fix=fix)


def _of_workers(status: FleetStatus) -> Iterator[Finding]:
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


def _of_disagreements(redis: Redis) -> Iterator[Finding]:
    workers = [worker.identity for worker in Presence(redis).workers()]
    for setting in dict.fromkeys(setting for worker in workers for setting in worker.shared):
        if message := describe_disagreement(setting, workers):
            level: Level = "note" if setting == "input_roots" else "fail"
            yield Finding(
                level=level, subject="settings", message=message, fix=f"Give all the same {setting}."
            )
    for unit in dict.fromkeys(unit for worker in workers for unit in worker.models):
        if len({worker.models[unit].model_dump_json() for worker in workers if unit in worker.models}) > 1:
            message = f"Workers have different models for {unit}, so one job may use several."
            yield Finding(
                level="note", subject="settings", message=message, fix="speechfleet status names them."
            )


def _of_dead_letters(redis: Redis) -> Iterator[Finding]:
    letters = read_dead_letters(redis)
    for (queue, reason), count in Counter((each.queue, each.reason) for each in letters).items():
        yield Finding(
            level="note",
            subject="dead letters",
            message=f"{count} set aside from {queue}, as no job. {reason}",
            fix=f"Mend the producer. The entries are in the list {keys.DEAD_LETTERS}, which you may delete.",
        )


def _of_queues(status: FleetStatus, redis: Redis) -> Iterator[Finding]:
    served = [unit for worker in status.workers for unit in worker.units]
    unserved = {unit: count for unit, count in status.queues.items() if not find_unit(unit, served)}
    for unit, count in unserved.items():
        if count:
            message = f"{count:,} jobs wait for {unit}, and no worker serves it."
            yield Finding(
                level="fail", subject="queues", message=message, fix=f"speechfleet worker --units {unit}"
            )
    if status.workers and (idle := ",".join(unit for unit, count in unserved.items() if not count)):
        message = f"No worker serves {idle}, so a job there would wait."
        yield Finding(
            level="note", subject="queues", message=message, fix=f"speechfleet worker --units {idle}"
        )
    strays = [
        name
        for name in _queue_names(redis)
        if not find_unit((read_queue_name(name) or ("",))[0], status.queues)
    ]
    for name in strays:
        message = f"{redis.llen(name):,} messages wait in {name}, which is no unit's queue."
        fix = "Add that unit to the settings, or mend its producer's `queue`."
        yield Finding(level="fail", subject="queues", message=message, fix=fix)
    if not (unserved or strays):
        yield Finding(level="ok", subject="queues", message="are all served")


def _queue_names(redis: Redis) -> list[str]:
    cursor, names = 0, set()
    for _ in range(_SCAN_STEPS):
        cursor, found = redis.scan(cursor, f"{keys.QUEUE}*", _SCAN_KEYS, "list")
        names.update(found)
        if not cursor:
            break
    return sorted(name for name in names if name.isprintable())


def _of_storage(fleet_config: FleetConfig) -> Finding:
    url = f"{fleet_config.storage_url.rstrip('/')}/doctor-{uuid.uuid4().hex}"
    try:
        storage_of(fleet_config)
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


def _own_config(settings: Settings) -> FleetConfig:
    return FleetConfig(describe_units(settings.units), settings.storage, False, settings.admission)


def _has_engines() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def _provision(action: str, names: Sequence[str]) -> Iterator[Finding]:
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
