"""Having a new voice's reference checked, which takes libraries that a producer may lack.

It runs as a program of its own: here if it can, and else under a worker's parent, which needs no unit or free child.
"""

import importlib.util
import subprocess
import sys
import time
import uuid

from pydantic import BaseModel

from speechfleet.contract.errors import FleetError, FleetUnreachable
from speechfleet.scheduler.app import FleetApp
from speechfleet.store.connection import Redis
from speechfleet.store.presence import Presence
from speechfleet.store.replies import send_reply, wait_for_reply

SCREEN_COMMAND = "speechfleet_screen"
_SECONDS = 60
#: The verdict of a machine that has no way to tell.
_UNABLE = "unreachable"


class Inquiry(BaseModel):
    url: str
    #: The user's own name for the file.
    name: str
    storage_url: str


class Verdict(BaseModel):
    seconds: float = 0
    #: Why it is refused.
    code: str | None = None
    message: str = ""


def screen(app: FleetApp, redis: Redis, inquiry: Inquiry) -> float:
    """The reference's seconds."""
    verdict = screen_here(inquiry)
    for worker in Presence(redis).workers() if verdict.code == _UNABLE else ():
        if verdict.code == _UNABLE:
            verdict = _ask(app, redis, worker.identity.id, worker.identity.hostname, inquiry) or verdict
    if verdict.code:
        raise (FleetUnreachable if verdict.code == _UNABLE else FleetError)(verdict.code, verdict.message)
    return verdict.seconds


def screen_here(inquiry: Inquiry) -> Verdict:
    if not all(map(importlib.util.find_spec, ("av", "onnxruntime", "silero_vad"))):
        advice = "Start a worker that has the `worker` extra, or install that extra here."
        return Verdict(code=_UNABLE, message=f"Nothing can check the voice's reference. {advice}")
    command = [sys.executable, "-P", "-m", "speechfleet.worker.screening"]
    try:
        done = subprocess.run(
            command, input=inquiry.model_dump_json().encode(), capture_output=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Verdict(code="timeout", message=f"{inquiry.name} could not be read within {_SECONDS} s.")
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return Verdict(code=_UNABLE, message=f"Checking {inquiry.name} failed: {reason}")
    return Verdict.model_validate_json(done.stdout)


def answer(redis: Redis, token: str, inquiry: Inquiry) -> None:
    send_reply(redis, token, screen_here(inquiry))


def _ask(app: FleetApp, redis: Redis, worker_id: str, hostname: str, inquiry: Inquiry) -> Verdict | None:
    token, deadline = uuid.uuid4().hex, time.monotonic() + _SECONDS + 5
    arguments = {"token": token, "url": inquiry.url, "name": inquiry.name}
    app.control.broadcast(SCREEN_COMMAND, arguments, [hostname])
    while time.monotonic() < deadline and Presence(redis).workers([worker_id]):
        if verdict := wait_for_reply(redis, token, Verdict, 1):
            return verdict
    return None
