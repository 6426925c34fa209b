"""Each key's usage, by unit and day, and its quotas. The Lua that ends a job counts the job's usage."""

import json
import math
import time
import uuid
from collections import defaultdict
from datetime import UTC, date, datetime

from speechfleet.contract.errors import FleetBusy
from speechfleet.contract.keys import PRIORITY_ORDER, Caller
from speechfleet.contract.requests import Priority
from speechfleet.contract.status import Usage
from speechfleet.store import keys
from speechfleet.store.redis.client import Redis, run_script

#: What Lua's `reached_quota` may return.
QUOTA_REPLIES = ("max_active", "audio_hours_per_day", "reserved_audio")
#: How long a live session counts after its last renewal, in case its gateway has died.
SESSION_SECONDS = 15
_DAY_SECONDS = 86_400
#: The Retry-After for `max_active` is short, since one of the key's jobs may end at any moment.
_ACTIVE_RETRY_SECONDS = 2
#: The Retry-After for a priority that the key may not use. Waiting won't help, but a 429 response needs a value.
_PRIORITY_RETRY_SECONDS = 3600


def read_usage(redis: Redis, owner: str | None, since: date | None, until: date | None) -> list[Usage]:
    """One key's usage, or every key's if there is no `owner`, the oldest day first."""
    today = redis.time()[0] // _DAY_SECONDS
    days = {}
    for number in range(today - keys.USAGE_DAYS, today + 1):
        day = datetime.fromtimestamp(number * _DAY_SECONDS, UTC).date()
        if (since or date.min) <= day <= (until or date.max):
            days[number] = day
    batch = redis.pipeline(transaction=False)
    for number in days:
        batch.hgetall(keys.usage(str(number)))
    rows = defaultdict[tuple[str, str, str], dict[str, float]](dict)
    for day, fields in zip(days.values(), batch.execute(), strict=True):
        for field, amount in fields.items():
            match field.split(" "):
                case key, unit, name if owner in (None, key):
                    rows[day.isoformat(), key, unit][name] = round(float(amount), 3)
    return [
        Usage.model_validate({"day": day, "key": key, "unit": unit} | amounts)
        for (day, key, unit), amounts in sorted(rows.items())
    ]


def count_utterance(redis: Redis, caller: Caller, unit: str, seconds: float) -> None:
    marker = [keys.counted(uuid.uuid4().hex)]
    run_script(redis, "count_utterance", marker, caller.name or "", unit, seconds)


def count_request(redis: Redis, caller: Caller) -> None:
    """Count one request. Raises FleetBusy if the caller is at its `requests_per_minute`."""
    max_requests = caller.quotas.requests_per_minute
    if not max_requests:
        return
    recent = keys.requests(caller.name or "")
    if wait := run_script(redis, "count_request", [recent], max_requests, uuid.uuid4().hex):
        raise quota_error(caller, "requests_per_minute", float(wait))


def open_session(redis: Redis, caller: Caller, token: str) -> None:
    """Count a live session for `SESSION_SECONDS`. Raises FleetBusy if the caller has as many as its quotas allow."""
    if quota := caller.quotas.session_quota:
        sessions = [keys.sessions(caller.name or "")]
        if not run_script(
            redis, "renew_session", sessions, token, SESSION_SECONDS, getattr(caller.quotas, quota)
        ):
            raise quota_error(caller, quota)


def renew_session(redis: Redis, caller: Caller, token: str) -> None:
    run_script(redis, "renew_session", [keys.sessions(caller.name or "")], token, SESSION_SECONDS, "")


def close_session(redis: Redis, caller: Caller, token: str) -> None:
    redis.zrem(keys.sessions(caller.name or ""), token)


def check_quotas(redis: Redis, caller: Caller, *, is_live: bool = False) -> None:
    """Raise FleetBusy before a job's audio is taken. The check that counts is made when the job is accepted."""
    quotas = job_quotas(caller, has_audio=True, is_live=is_live)
    if quotas != "{}" and (quota := run_script(redis, "check_quotas", [], caller.name or "", quotas)):
        raise quota_error(caller, quota)


def check_priority_quota(caller: Caller, priority: Priority) -> None:
    if PRIORITY_ORDER.index(priority) < PRIORITY_ORDER.index(caller.quotas.max_priority):
        raise quota_error(caller, "max_priority", _PRIORITY_RETRY_SECONDS)


def job_quotas(caller: Caller, *, has_audio: bool, is_live: bool = False) -> str:
    """The quotas on a new job, as JSON for Lua's `reached_quota`. `has_audio` is whether it takes or makes audio.

    A live session was checked when it opened, so the key's other open jobs never keep its utterances out.
    """
    quotas: dict[str, float] = {}
    if caller.quotas.max_active and not is_live:
        quotas["max_active"] = caller.quotas.max_active
    if caller.quotas.audio_hours_per_day and has_audio:
        quotas["audio_hours_per_day"] = caller.quotas.audio_hours_per_day
        quotas["is_live"] = is_live
    return json.dumps(quotas)


def quota_error(caller: Caller, quota: str, seconds: float = _ACTIVE_RETRY_SECONDS) -> FleetBusy:
    """`quota` is a quota's name, or another of the `QUOTA_REPLIES`."""
    if quota == "audio_hours_per_day":
        seconds = _DAY_SECONDS - time.time() % _DAY_SECONDS
    advice = {
        "max_active": "Try again when one of the key's jobs or live sessions has ended.",
        "max_sessions": "Close one of the key's live sessions first.",
        "max_priority": "Ask for a lower priority.",
        "reserved_audio": "Its open jobs may use all that is left today. Try again when one has ended.",
    }.get(quota, f"Try again in {math.ceil(seconds):,} s.")
    if quota == "reserved_audio":
        quota = "audio_hours_per_day"
    message = f"The key {caller.name} is at its quota {quota} = {getattr(caller.quotas, quota)}. {advice}"
    error = FleetBusy("quota_exceeded", message)
    error.quota, error.retry_after = quota, math.ceil(seconds)
    return error
