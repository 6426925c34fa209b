"""Delivering the webhooks of jobs that have ended, signed by the Standard Webhooks specification."""

import asyncio
import json
import logging
import ssl
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

import httpx2
from redis import RedisError
from standardwebhooks import Webhook

from speechfleet.client.event_loop import off_loop
from speechfleet.client.service import ServiceFleet
from speechfleet.contract.settings import GatewaySettings
from speechfleet.contract.status import JobInfo
from speechfleet.gateway.storage_urls import public_record
from speechfleet.scheduler.logs import with_fields
from speechfleet.store.files.input_roots import is_within

logger = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.25
_DELIVERY_TIMEOUT_SECONDS = 10
_MAX_CONCURRENT_DELIVERIES = 200


def is_allowed_url(url: str, settings: GatewaySettings) -> bool:
    """Whether a URL lies under `webhook_prefixes`. Characters that URL parsers disagree on are refused."""
    is_plain = url.isascii() and url.isprintable() and not set(url) & set(" \\#")
    return is_plain and is_within(url.partition("?")[0] + "/", settings.webhook_prefixes)


async def deliver_webhooks(fleet: ServiceFleet) -> None:
    """Poll Redis for webhooks that are due and deliver them, until cancelled."""
    deliveries = set[asyncio.Task[None]]()
    # The HTTP client uses the system's certificates and no proxy. It follows no redirect, which could lead anywhere.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx2.AsyncClient(
        verify=ssl.create_default_context(), trust_env=False, timeout=None, limits=limits
    ) as http:
        while True:
            if len(deliveries) < _MAX_CONCURRENT_DELIVERIES:
                with suppress(RedisError):
                    for event in await off_loop(fleet.webhooks.take_due):
                        delivery = asyncio.create_task(_deliver(fleet, http, event))
                        deliveries.add(delivery)
                        delivery.add_done_callback(deliveries.discard)
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)


async def _deliver(fleet: ServiceFleet, http: httpx2.AsyncClient, event: str) -> None:
    outbox = fleet.webhooks
    # If Redis fails, the delivery's lease expires and the webhook is tried again later.
    with suppress(RedisError):
        record = await off_loop(partial(outbox.record, event))
        failure = None
        if record:
            failure = await _post(http, record.spec.webhook or "", record.info, fleet.settings.gateway)
        if record and failure:
            will_retry = await off_loop(partial(outbox.postpone, event))
            logger.warning(
                "The webhook of job %s failed: %s. %s",
                record.job_id,
                failure,
                "It will be tried again." if will_retry else "That was its last try.",
                extra=with_fields(job_id=record.job_id, unit=record.unit, key=record.spec.owner),
            )
        else:
            await off_loop(partial(outbox.settle, event))


async def _post(http: httpx2.AsyncClient, url: str, info: JobInfo, settings: GatewaySettings) -> str | None:
    """Post one webhook. Returns the reason if the delivery failed, and None if it succeeded."""
    if not is_allowed_url(url, settings):
        return "its URL is not under this gateway's webhook_prefixes"
    webhook_id = f"{info.id}-{round((info.ended or 0) * 1000)}"
    body = json.dumps({"id": webhook_id, "type": f"job.{info.state}", "data": public_record(info)})
    now = datetime.now(UTC)
    headers = {
        "Content-Type": "application/json",
        "webhook-id": webhook_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(settings.webhook_key).sign(webhook_id, now, body),
    }
    try:
        # The response is opened as a stream so that its body, which could be of any size, is never read.
        async with (
            asyncio.timeout(_DELIVERY_TIMEOUT_SECONDS),
            http.stream("POST", url, content=body, headers=headers) as response,
        ):
            return None if response.is_success else f"HTTP {response.status_code}"
    except (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError) as error:
        return type(error).__name__
