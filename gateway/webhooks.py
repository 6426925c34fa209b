"""Telling a caller that its job has ended, as the Standard Webhooks specification has it."""

import asyncio
import base64
import hmac
import http.client
import json
import logging
import time
from contextlib import closing, suppress
from functools import partial
from urllib.parse import quote, urlsplit

from redis import RedisError

from speechfleet.client import Fleet
from speechfleet.client.asynchronous import off_loop
from speechfleet.contract.requests import SpeakRequest
from speechfleet.contract.settings import GatewaySettings
from speechfleet.contract.status import ENDED, JobInfo
from speechfleet.store.records import Records
from speechfleet.store.roots import is_within
from speechfleet.store.webhooks import Webhooks

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_TIMEOUT_SECONDS = 10
_MOST_AT_ONCE = 200


def is_listed(url: str, settings: GatewaySettings) -> bool:
    is_plain = url.isascii() and url.isprintable() and not set(url) & set(" \\#")
    return is_plain and is_within(url.partition("?")[0] + "/", settings.webhook_prefixes)


def shown(info: JobInfo) -> str:
    """A job's record as JSON, with a route in place of its audio's place in storage."""
    if info.task == SpeakRequest.task and info.result:
        info.result["audio"] = f"/v1/jobs/{quote(info.id, safe='')}/audio"
    return json.dumps(info.model_dump())


async def deliver_for_ever(fleet: Fleet) -> None:
    owed, running = Webhooks(fleet._redis), set[asyncio.Task[None]]()
    while True:
        with suppress(RedisError):
            for job_id in await off_loop(owed.take_due) if len(running) < _MOST_AT_ONCE else ():
                running.add(task := asyncio.create_task(off_loop(partial(_deliver, fleet, job_id))))
                task.add_done_callback(running.discard)
        await asyncio.sleep(_POLL_SECONDS)


def _deliver(fleet: Fleet, job_id: str) -> None:
    owed, settings = Webhooks(fleet._redis), fleet._settings.gateway
    with suppress(RedisError):  # It comes due again by itself.
        record = Records(fleet._redis).get(job_id)
        # A job that has been retried makes its webhook due again when it ends.
        if (
            record is None
            or record.state not in ENDED
            or (fault := _post(record.order.webhook or "", record.info, settings)) is None
        ):
            owed.settle(job_id)
        else:
            sequel = "It is tried again." if owed.put_off(job_id) else "That was its last try."
            logger.warning("The webhook of job %s failed: %s. %s", job_id, fault, sequel)


def _post(url: str, info: JobInfo, settings: GatewaySettings) -> str | None:
    """Gives what went wrong. A redirect is not followed, since it could lead anywhere."""
    if not is_listed(url, settings):
        return "this gateway doesn't list its URL"
    event, now = f"{info.id}-{round((info.ended or 0) * 1000)}", int(time.time())
    body = f'{{"id": "{event}", "type": "job.{info.state}", "data": {shown(info)}}}'.encode()
    signature = base64.b64encode(
        hmac.digest(settings.webhook_key, f"{event}.{now}.".encode() + body, "sha256")
    )
    headers = {
        "webhook-id": event,
        "webhook-timestamp": str(now),
        "webhook-signature": f"v1,{signature.decode()}",
    }
    parts = urlsplit(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    try:
        with closing(kind(parts.netloc, timeout=_TIMEOUT_SECONDS)) as connection:
            target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            connection.request("POST", target, body, headers | {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                return None if 200 <= response.status < 300 else f"HTTP {response.status}"
    except (OSError, http.client.HTTPException) as error:
        return type(error).__name__
