"""Delivering the webhooks of jobs that have ended, signed by the Standard Webhooks specification."""

import asyncio
import json
import logging
import ssl
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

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
from speechfleet.store.jobs.records import Record

logger = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.25
_DELIVERY_TIMEOUT_SECONDS = 10
_BUSY_POLL_INTERVAL_SECONDS = 0.05
#: Each receiver has its own limit, so that one that hangs holds up only its own events.
_MAX_DELIVERIES_PER_RECEIVER = 32


class WebhookMessage(NamedTuple):
    body: Mapping[str, Any]
    method: str = "POST"


#: By a protocol's name: what makes its message from a job's record and the options in the job's `webhook_format`.
WebhookFormats = Mapping[str, Callable[[JobInfo, Any], WebhookMessage]]


def is_allowed_url(url: str, settings: WebhookSettings) -> bool:
    """Whether a URL lies under `webhook_prefixes`. Characters that URL parsers disagree on are refused."""
    is_plain = url.isascii() and url.isprintable() and not set(url) & set(" \\#")
    return is_plain and is_within(url.partition("?")[0] + "/", settings.webhook_prefixes)


async def deliver_webhooks(fleet: ServiceFleet, formats: WebhookFormats) -> None:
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
                delivery = asyncio.create_task(_deliver(fleet, http, event, formats))
                receivers_by_delivery[delivery] = receiver
                delivery.add_done_callback(receivers_by_delivery.pop)
            await asyncio.sleep(
                _BUSY_POLL_INTERVAL_SECONDS if receivers_by_delivery else _POLL_INTERVAL_SECONDS
            )


async def _deliver(
    fleet: ServiceFleet, http: httpx2.AsyncClient, event: str, formats: WebhookFormats
) -> None:
    outbox = fleet.webhooks
    # If Redis fails, the delivery's lease expires and the webhook is tried again later.
    with suppress(RedisError):
        record = await off_loop(partial(outbox.record, event))
        failure = None
        if record:
            settings = fleet.settings.gateway.webhooks_of(record.spec.owner)
            failure = await _send(http, record, settings, formats)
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


def _build_request(record: Record, settings: WebhookSettings, formats: WebhookFormats) -> dict[str, Any]:
    info = record.info
    webhook_id = f"{info.id}-{round((info.ended or 0) * 1000)}"
    for protocol, options in (record.spec.webhook_format or {}).items():
        if protocol in formats:
            message = formats[protocol](info, options)
            break
    else:
        message = WebhookMessage({"id": webhook_id, "type": f"job.{info.state}", "data": public_record(info)})
    body = json.dumps(message.body)
    now = datetime.now(UTC)
    headers = {
        "Content-Type": "application/json",
        "webhook-id": webhook_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(settings.webhook_key).sign(webhook_id, now, body),
    }
    return {"method": message.method, "content": body, "headers": headers}


async def _send(
    http: httpx2.AsyncClient, record: Record, settings: WebhookSettings, formats: WebhookFormats
) -> str | None:
    """Send one webhook. Returns the reason if the delivery failed, and None if it succeeded."""
    url = record.spec.webhook or ""
    if not is_allowed_url(url, settings):
        return "its URL is not under the webhook_prefixes that this gateway has for its key"
    # A long transcript takes a while to write out, which would stall the event loop.
    request = await off_loop(partial(_build_request, record, settings, formats))
    try:
        # The response is opened as a stream so that its body, which could be of any size, is never read.
        async with (
            asyncio.timeout(_DELIVERY_TIMEOUT_SECONDS),
            http.stream(url=url, **request) as response,
        ):
            return None if response.is_success else f"HTTP {response.status_code}"
    except (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError) as error:
        return type(error).__name__
