"""The log of every process of the fleet, as text or as a JSON object on each line."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

from celery.app.log import Logging

from speechfleet.contract.settings import Settings

#: The name of the log record's attribute that holds the extra fields for the JSON log.
_FIELDS = "speechfleet"


def with_fields(**fields: object) -> dict[str, Any]:
    """A logger's `extra`, with fields for the JSON log. No field may hold a user's text."""
    return {_FIELDS: {name: value for name, value in fields.items() if value is not None}}


class _JsonFormatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "pid": record.process,
            "logger": record.name,
            "message": super().format(record),
        }
        return json.dumps(line | getattr(record, _FIELDS, {}), default=str)


def start_logging(settings: Settings, process: str) -> None:
    """Set up logging for a process in which Celery doesn't."""
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    logging.basicConfig(
        format=f"[%(asctime)s: %(levelname)s/{process.capitalize()}] %(message)s",
        level=max(level, logging.WARNING),
    )
    logging.captureWarnings(capture=True)
    logging.getLogger("speechfleet").setLevel(level)
    _apply_log_format(settings, logging.getLogger(), process)


def _apply_log_format(settings: Settings, logger: logging.Logger, process: str) -> None:
    if settings.log_format == "json":
        for handler in logger.handlers:
            handler.setFormatter(_JsonFormatter(process))


def hide_chord_errors() -> None:
    """Drop Celery's log line for a failed chord. It has a member's error message, which may quote the job's input."""
    logging.getLogger("celery.backends.redis").addFilter(lambda line: not str(line.msg).startswith("Chord "))


class CeleryLogging(Logging):  # type: ignore[misc]
    """Only the fleet's own loggers go down to `debug`, since at that level the libraries print jobs' messages."""

    def setup_logging_subsystem(self, loglevel: int | None = None, *args: Any, **options: Any) -> Any:
        settings = self.app.settings
        if "log_level" in settings.model_fields_set and not self.already_setup:
            level = logging.getLevelNamesMapping()[settings.log_level.upper()]
            logging.getLogger("speechfleet").setLevel(level)
            loglevel = max(level, logging.INFO, loglevel or 0)
        self._process = "worker" if options.get("hostname") else "beat"
        return super().setup_logging_subsystem(loglevel, *args, **options)

    def setup_handlers(self, logger: logging.Logger, *args: Any, **options: Any) -> Any:
        super().setup_handlers(logger, *args, **options)
        _apply_log_format(self.app.settings, logger, self._process)
        return logger
