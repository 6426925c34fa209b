"""Delivering the webhooks of jobs that have ended, signed by the Standard Webhooks specification."""

import asyncio
import json
import logging
import ssl
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

import httpx2
from redis import RedisError
from standardwebhooks import Webhook

from speechfleet.client.event_loop import off_loop
from speechfleet.client.service import ServiceFleet
from speechfleet.contract.keys import WebhookSettings
from speechfleet.contract.status import JobInfo
from speechfleet.gateway.storage_urls import public_record
from speechfleet.scheduler.logs import with_fields
from speechfleet.store.files.input_roots import is_within

logger = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.25
_DELIVERY_TIMEOUT_SECONDS = 10
_BUSY_POLL_INTERVAL_SECONDS = 0.05
#: Each receiver has its own limit, so that one that hangs holds up only its own events.
_MAX_DELIVERIES_PER_RECEIVER = 32


def is_allowed_url(url: str, settings: WebhookSettings) -> bool:
    """Whether a URL lies under `webhook_prefixes`. Characters that URL parsers disagree on are refused."""
    is_plain = url.isascii() and url.isprintable() and not set(url) & set(" \\#")
    return is_plain and is_within(url.partition("?")[0] + "/", settings.webhook_prefixes)


async def deliver_webhooks(fleet: ServiceFleet) -> None:
    """Poll Redis for webhooks that are due and deliver them, until cancelled."""
    receivers_by_delivery: dict[asyncio.Task[None], str] = {}
    # The HTTP client uses the system's certificates and no proxy. It follows no redirect, which could lead anywhere.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx2.AsyncClient(
        verify=ssl.create_default_context(), trust_env=False, timeout=None, limits=limits
    ) as http:
        while True:
            in_progress = Counter(receivers_by_delivery.values())
            due: dict[str, str] = {}
            with suppress(RedisError):
                due = await off_loop(
                    partial(fleet.webhooks.take_due, in_progress, _MAX_DELIVERIES_PER_RECEIVER)
                )
            for event, receiver in due.items():
                delivery = asyncio.create_task(_deliver(fleet, http, event))
                receivers_by_delivery[delivery] = receiver
                delivery.add_done_callback(receivers_by_delivery.pop)
            await asyncio.sleep(
                _BUSY_POLL_INTERVAL_SECONDS if receivers_by_delivery else _POLL_INTERVAL_SECONDS
            )


async def _deliver(fleet: ServiceFleet, http: httpx2.AsyncClient, event: str) -> None:
    outbox = fleet.webhooks
    # If Redis fails, the delivery's lease expires and the webhook is tried again later.
    with suppress(RedisError):
        record = await off_loop(partial(outbox.record, event))
        failure = None
        if record:
            settings = fleet.settings.gateway.webhooks_of(record.spec.owner)
            failure = await _post(http, record.spec.webhook or "", record.info, settings)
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


async def _post(http: httpx2.AsyncClient, url: str, info: JobInfo, settings: WebhookSettings) -> str | None:
    """Post one webhook. Returns the reason if the delivery failed, and None if it succeeded."""
    if not is_allowed_url(url, settings):
        return "its URL is not under the webhook_prefixes that this gateway has for its key"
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
