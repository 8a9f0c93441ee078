"""Logs as JSON lines, and Prometheus metrics. Neither holds a token, a URL or a user's data."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "color_message"}


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _STANDARD},
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def log_to_standard_error() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("mapmill").setLevel(logging.INFO)


class ServerMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "mapmill", "registry": self.registry}
        ProcessCollector(registry=self.registry)
        self.requests = Histogram(
            "request_seconds", "Time to answer", ["method", "route", "status"], **own
        )
        self.jobs_ended = Counter("jobs_ended", "Runs that have ended", ["state"], **own)
        self.jobs = Gauge("jobs", "Jobs that have not ended", ["state"], **own)
        self.slots = Gauge("worker_slots", "Slots of workers", ["state"], **own)
        self.leading = Gauge("leading", "1 if this server leads, 0 if it waits", **own)
