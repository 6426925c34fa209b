"""The settings of a Redis server that can lose jobs, and whether it is full."""

from contextlib import suppress

from redis import ResponseError

from speechfleet.contract.sizes import format_size
from speechfleet.store.redis.client import Redis


def find_unsafe_settings(redis: Redis) -> list[str]:
    """A warning for each unsafe setting, worded to follow the server's name. An unreadable setting counts as safe."""
    policy = _info(redis, "memory", "maxmemory_policy") or _config(redis, "maxmemory-policy")
    append_only = _info(redis, "persistence", "aof_enabled") or _config(redis, "appendonly")
    risks = []
    if policy not in (None, "noeviction"):
        risks.append(
            f"may evict keys, and with them accepted jobs: its maxmemory-policy is {policy}. Set it to noeviction."
        )
    if append_only in ("0", "no"):
        snapshots = _config(redis, "save")
        if snapshots is None:
            fault = "keeps no append-only file, so a crash loses recent jobs, or all."
        elif snapshots:
            fault = "keeps snapshots only, so a crash loses the jobs since the last one."
        else:
            fault = "has no persistence, so a restart loses every job."
        risks.append(f"{fault} Set appendonly to yes, and appendfsync to always.")
    elif (sync := _config(redis, "appendfsync")) not in (None, "always"):
        risks.append(f"can lose its newest jobs in a power cut: its appendfsync is {sync}. Set it to always.")
    return risks


def find_full_memory(redis: Redis) -> str | None:
    """A warning, worded to follow the server's name, if Redis is too full for new jobs by admit_jobs.lua's rule."""
    with suppress(ResponseError):
        memory = redis.info("memory")
        used = memory["used_memory"] - memory.get("mem_not_counted_for_evict", 0)
        max_bytes = memory.get("maxmemory", 0)
        if max_bytes and used > 0.9 * max_bytes:
            return f"has used {format_size(used)} of its maxmemory of {format_size(max_bytes)}."
    return None


def _info(redis: Redis, section: str, name: str) -> str | None:
    with suppress(ResponseError, KeyError):
        return str(redis.info(section)[name])
    return None


def _config(redis: Redis, name: str) -> str | None:
    with suppress(ResponseError, KeyError):
        return str(redis.config_get(name)[name] or "")
    return None
