"""Telling a caller that its job has ended, as the Standard Webhooks specification has it."""

import asyncio
import json
import logging
import ssl
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from urllib.parse import quote

import httpx2
from redis import RedisError
from standardwebhooks import Webhook

from speechfleet.client.event_loop import off_loop
from speechfleet.client.service import ServiceFleet
from speechfleet.contract.settings import GatewaySettings
from speechfleet.contract.status import JobInfo
from speechfleet.scheduler.logs import with_fields
from speechfleet.store.files.input_roots import is_within

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_TIMEOUT_SECONDS = 10
_MAX_AT_ONCE = 200


def is_listed(url: str, settings: GatewaySettings) -> bool:
    is_plain = url.isascii() and url.isprintable() and not set(url) & set(" \\#")
    return is_plain and is_within(url.partition("?")[0] + "/", settings.webhook_prefixes)


def shown(info: JobInfo) -> str:
    """A job's record as JSON, with a route in place of its audio's place in storage."""
    for result in [info.result, *info.result.get("then", ())] if info.result else ():
        if "audio" in result:
            result["audio"] = audio_route(info.id)
    return json.dumps(info.model_dump())


def audio_route(job_id: str) -> str:
    return f"/v1/jobs/{quote(job_id, safe='')}/audio"


async def deliver_for_ever(fleet: ServiceFleet) -> None:
    running = set[asyncio.Task[None]]()
    # With the system's certificates, and no proxy. A redirect is not followed, since it could lead anywhere.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx2.AsyncClient(
        verify=ssl.create_default_context(), trust_env=False, timeout=None, limits=limits
    ) as http:
        while True:
            with suppress(RedisError):
                for event in await off_loop(fleet.webhooks.take_due) if len(running) < _MAX_AT_ONCE else ():
                    running.add(task := asyncio.create_task(_deliver(fleet, http, event)))
                    task.add_done_callback(running.discard)
            await asyncio.sleep(_POLL_SECONDS)


async def _deliver(fleet: ServiceFleet, http: httpx2.AsyncClient, event: str) -> None:
    owed, settings = fleet.webhooks, fleet.settings.gateway
    with suppress(RedisError):  # It comes due again by itself.
        record = await off_loop(partial(owed.record, event))
        if record and (fault := await _post(http, record.spec.webhook or "", record.info, settings)):
            has_more = await off_loop(partial(owed.postpone, event))
            sequel = "It is tried again." if has_more else "That was its last try."
            logger.warning(
                "The webhook of job %s failed: %s. %s",
                record.job_id,
                fault,
                sequel,
                extra=with_fields(job_id=record.job_id, unit=record.unit, key=record.spec.owner),
            )
        else:
            await off_loop(partial(owed.settle, event))


async def _post(http: httpx2.AsyncClient, url: str, info: JobInfo, settings: GatewaySettings) -> str | None:
    """Returns what went wrong, if anything did."""
    if not is_listed(url, settings):
        return "this gateway doesn't list its URL"
    event, now = f"{info.id}-{round((info.ended or 0) * 1000)}", datetime.now(UTC)
    body = f'{{"id": "{event}", "type": "job.{info.state}", "data": {shown(info)}}}'
    headers = {
        "Content-Type": "application/json",
        "webhook-id": event,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(settings.webhook_key).sign(event, now, body),
    }
    try:
        # As a stream, so that the answer's body is never read.
        async with (
            asyncio.timeout(_TIMEOUT_SECONDS),
            http.stream("POST", url, content=body, headers=headers) as reply,
        ):
            return None if reply.is_success else f"HTTP {reply.status_code}"
    except (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError) as error:
        return type(error).__name__
