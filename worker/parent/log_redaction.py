"""Keeping a job's text out of the log, where Celery would print a message that it drops."""

import logging
from typing import Any

from celery import bootsteps
from celery.worker.consumer import consumer as stock

_REASONS = {
    stock.UNKNOWN_FORMAT: "it names no task",
    stock.UNKNOWN_TASK_ERROR: "there is no task %s",
    stock.INVALID_TASK_ERROR: "it breaks Celery's protocol, or is not JSON",
    stock.MESSAGE_DECODE_ERROR: "its body can't be decoded",
}


class LogRedaction(bootsteps.Step):  # type: ignore[misc]
    """A step of the consumer, so that the worker of a user's own app logs as it always did."""

    def __init__(self, consumer: Any, **options: Any) -> None:
        super().__init__(consumer, **options)
        stock.logger.addFilter(_without_body)


def _without_body(line: logging.LogRecord) -> bool:
    if reason := _REASONS.get(str(line.msg)):
        line.args = tuple(line.args or ())[: reason.count("%s")]
        line.msg, line.exc_info = f"A message is dropped: {reason}.", None
    return True
