"""Checking a new voice's reference recording, which needs libraries that a producer may lack.

The check runs in a process of its own: on this machine if it can, and otherwise under any worker's parent.
"""

import importlib.util
import subprocess
import sys
import time
import uuid

from pydantic import BaseModel

from speechfleet.contract.errors import FleetError, FleetUnreachable
from speechfleet.scheduler.app import FleetApp
from speechfleet.store.fleet.presence import Presence
from speechfleet.store.fleet.replies import send_reply, wait_for_reply
from speechfleet.store.redis.client import Redis

VOICE_CHECK_COMMAND = "speechfleet_screen"
_TIMEOUT_SECONDS = 60
#: The error code that a machine returns if it can't run the check itself.
_UNABLE = "unreachable"


class VoiceCheck(BaseModel):
    url: str
    #: The user's own name for the file.
    name: str
    storage_url: str


class CheckResult(BaseModel):
    seconds: float = 0
    #: The error code, if the reference is refused.
    code: str | None = None
    message: str = ""


def check_voice(app: FleetApp, redis: Redis, check: VoiceCheck) -> float:
    """Return the reference's length in seconds. Raises FleetError if the reference is refused."""
    result = check_locally(check)
    if result.code == _UNABLE:
        for worker in Presence(redis).workers():
            result = _ask(app, redis, worker.identity.id, worker.identity.hostname, check) or result
            if result.code != _UNABLE:
                break
    if result.code == _UNABLE:
        raise FleetUnreachable(result.code, result.message)
    if result.code:
        raise FleetError(result.code, result.message)
    return result.seconds


def check_locally(check: VoiceCheck) -> CheckResult:
    if not all(map(importlib.util.find_spec, ("av", "onnxruntime", "silero_vad"))):
        advice = "Start a worker that has the `worker` extra, or install that extra here."
        return CheckResult(code=_UNABLE, message=f"Nothing can check the voice's reference. {advice}")
    command = [sys.executable, "-P", "-m", "speechfleet.worker.jobs.check_reference"]
    try:
        done = subprocess.run(
            command, input=check.model_dump_json().encode(), capture_output=True, timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return CheckResult(
            code="timeout", message=f"{check.name} could not be read within {_TIMEOUT_SECONDS} s."
        )
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return CheckResult(code=_UNABLE, message=f"Checking {check.name} failed: {reason}")
    return CheckResult.model_validate_json(done.stdout)


def reply_to_check(redis: Redis, token: str, check: VoiceCheck) -> None:
    send_reply(redis, token, check_locally(check))


def _ask(app: FleetApp, redis: Redis, worker_id: str, hostname: str, check: VoiceCheck) -> CheckResult | None:
    """Have one worker run the check. Returns None if it stops or doesn't answer in time."""
    token = uuid.uuid4().hex
    deadline = time.monotonic() + _TIMEOUT_SECONDS + 5
    arguments = {"token": token, "url": check.url, "name": check.name}
    app.control.broadcast(VOICE_CHECK_COMMAND, arguments, [hostname])
    while time.monotonic() < deadline and Presence(redis).workers([worker_id]):
        if result := wait_for_reply(redis, token, CheckResult, 1):
            return result
    return None
